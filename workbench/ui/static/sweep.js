// Two ways to run the job that is in the form: as a sweep, and on a cluster.
import { callout, h, redraw, uniqueId } from "./dom.js";

function editsWarning(kernel) {
  const warning = callout("warning", h("p", {}, "This uses the job in the form, without your edits to the script."));
  kernel.watch(["script"], ({ edited }) => (warning.hidden = !edited));
  return warning;
}

export function sweepView(kernel) {
  const { keys } = kernel.get("sweep");
  const known = h("datalist", { id: uniqueId() }, Object.entries(keys).map(([value, { title }]) => h("option", { value }, title)));
  const [lines, messages] = [h("div.stack"), h("div.stack")];
  const axes = () =>
    [...lines.children].flatMap((line) => {
      const [key, values] = [...line.querySelectorAll("input")].map((input) => input.value.trim());
      return key && values ? [`${key}=${values}`] : [];
    });
  let timer;
  const check = () => {
    clearTimeout(timer);
    timer = setTimeout(() => kernel.send("grid", { axes: axes() }), 250);
  };

  function addLine() {
    const plain = { type: "text", spellcheck: "false", autocomplete: "off" };
    const key = h("input.input", { ...plain, list: known.id, placeholder: "learning_rate", "aria-label": "Key to sweep" });
    const values = h("input.input", { ...plain, placeholder: "1e-4, 3e-4, 1e-3", "aria-label": "Its values" });
    const help = h("span.axis-help");
    const remove = h("button.reset", { "aria-label": "Remove this key", onclick: () => (line.remove(), check()) }, "×");
    const line = h("div.axis", { oninput: () => (redraw(help, keys[key.value.trim()]?.help ?? "", String), check()) }, key, values, remove, help);
    lines.append(line);
    return key;
  }

  const launch = h("button.button.primary", { onclick: () => kernel.send("sweep", { axes: axes() }) });
  kernel.watch(["sweep"], ({ size, mistake, doing }) => {
    launch.disabled = !size || Boolean(doing);
    redraw(launch, doing || (size ? `Launch ${size} run${size === 1 ? "" : "s"}` : "Launch"), String);
    redraw(messages, mistake, () => mistake && callout("error", h("p", {}, mistake)));
  });
  addLine();
  return h(
    "div.stack.drawer",
    {},
    h("p.muted", {}, 'Runs the job under Set up once for each combination. Put commas between values, and quotes around text that is empty or has a comma: "", "a, b".'),
    editsWarning(kernel),
    lines,
    known,
    messages,
    h("div.spread", {}, h("button.link", { onclick: () => addLine().focus() }, "Add a key"), launch),
  );
}

export function clusterView(kernel) {
  const folder = h("input.input", { type: "text", value: "cluster-job", spellcheck: "false", "aria-label": "Folder to export to" });
  const write = h("button.button", { onclick: () => kernel.send("export_cluster", { folder: folder.value }) }, "Write the files");
  const messages = h("div.stack");
  kernel.watch(["cluster"], (cluster) => {
    write.disabled = Boolean(cluster.busy);
    redraw(messages, cluster, ({ error, message, commands }) => [
      error && callout("error", h("p", {}, error)),
      message && [h("p", {}, message, " In that folder:"), h("pre.commands", {}, commands)],
    ]);
  });
  return h(
    "div.stack.drawer",
    {},
    h("p.muted", {}, "Writes the job under Set up as train.py, with a batch file for Slurm and the torchrun command for each node. The number of nodes and the Slurm options are in the Cluster group under More settings."),
    editsWarning(kernel),
    h("div.joined", {}, folder, write),
    messages,
  );
}
