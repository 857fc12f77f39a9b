// Fails if built/ is stale; with `record`, notes that it is fresh. Builds differ byte for byte, so it hashes the sources.

import { createHash } from "node:crypto";
import { existsSync, readdirSync, readFileSync, writeFileSync } from "node:fs";

const RECORD = "built/sources.sha256";
const sources = ["src", "style", "editor"].flatMap((folder) => readdirSync(folder).map((name) => `${folder}/${name}`));

const hash = createHash("sha256");
for (const path of [...sources, "package.json", "package-lock.json", "tsconfig.json"].sort()) {
  hash.update(`${path}\0${readFileSync(path, "utf8").replaceAll("\r\n", "\n")}\0`);
}
const digest = `${hash.digest("hex")}\n`;

if (process.argv[2] === "record") {
  writeFileSync(RECORD, digest);
} else if (!existsSync(RECORD) || readFileSync(RECORD, "utf8").trim() !== digest.trim()) {
  console.error("extensions/built is not built from these sources. Run `make extension`, and commit what it changes.");
  process.exit(1);
}
