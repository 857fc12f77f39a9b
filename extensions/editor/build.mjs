// Bundles codemirror.js into the Python package, and puts the licence of each bundled package beside it.

import { readFileSync, writeFileSync } from "node:fs";
import { resolve } from "node:path";
import { rspack } from "@rspack/core";

const path = resolve("../workbench/ui/static/libraries");
const output = { path, filename: "codemirror.min.js", library: { type: "commonjs2" } };

rspack({ mode: "production", entry: "./editor/codemirror.js", devtool: false, output }, (error, stats) => {
  if (error || stats.hasErrors()) throw error ?? new Error(stats.toString());
  const files = [...stats.compilation.fileDependencies].filter((file) => file.endsWith(".js"));
  const names = new Set(files.flatMap((file) => file.match(/node_modules\/((?:@[^/]+\/)?[^/]+)\//)?.[1] ?? []));
  const licences = [...names]
    .sort()
    .map((name) => `${name}\n\n${readFileSync(`node_modules/${name}/LICENSE`, "utf8")}`);
  writeFileSync(`${path}/codemirror.LICENSE.txt`, licences.join("\n\n"));
});
