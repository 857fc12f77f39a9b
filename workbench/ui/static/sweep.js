// Two ways to run the job that is in the form: as a sweep, and on a cluster.
import { callout, h, redraw } from "./dom.js";
import { keyLines } from "./keys.js";
import { noticeView, prose } from "./message.js";

function editsWarning(kernel) {
  const warning = callout("warning", h("p", {}, "This uses the job in the form, without your edits to the script."));
  kernel.watch(["script"], ({ edited }) => (warning.hidden = !edited));
  return warning;
}

export function sweepView(kernel) {
  const messages = h("div.stack");
  let timer;
  const check = () => {
    clearTimeout(timer);
    timer = setTimeout(() => kernel.send("grid", { axes: lines.typed() }), 250);
  };
  const boxes = { key: { placeholder: "learning_rate", "aria-label": "Key to sweep" }, value: { placeholder: "1e-4, 3e-4, 1e-3", "aria-label": "Its values" } };
  const lines = keyLines(kernel, boxes, check);

  const launch = h("button.button.primary", { onclick: () => kernel.send("sweep", { axes: lines.typed() }) });
  kernel.watch(["sweep", "unanswered"], ({ size, mistake = [], doing }, unanswered) => {
    launch.disabled = !size || Boolean(doing) || unanswered.some(({ action }) => action === "sweep");
    redraw(launch, doing || (size ? `Launch ${size} run${size === 1 ? "" : "s"}` : "Launch"), String);
    // A line is half filled whenever it is being typed, which is no error yet.
    const isUnfinished = lines.typed().some(([key, values]) => Boolean(key) !== Boolean(values));
    redraw(messages, [mistake, isUnfinished], () => mistake.length > 0 && callout(isUnfinished ? "note" : "error", h("p", {}, prose(mistake))));
  });
  lines.add();
  return h(
    "div.stack.drawer",
    {},
    h("p.muted", {}, 'Runs the job under Set up once for each combination. Put commas between values, and quotes around text that is empty or has a comma: "", "a, b".'),
    editsWarning(kernel),
    lines.elements,
    messages,
    h("div.spread", {}, lines.adder, launch),
  );
}

export function clusterView(kernel) {
  const folder = h("input.input", { type: "text", value: "cluster-job", spellcheck: "false", "aria-label": "Folder to export to" });
  const write = h("button.button", { onclick: () => kernel.send("export_cluster", { folder: folder.value }) }, "Write the files");
  return h(
    "div.stack.drawer",
    {},
    h("p.muted", {}, "Writes the job under Set up as train.py, with a batch file for Slurm and the torchrun command for each node. The number of nodes and the Slurm options are in the Cluster group under More settings."),
    editsWarning(kernel),
    h("div.joined", {}, folder, write),
    noticeView(kernel, "cluster"),
  );
}
