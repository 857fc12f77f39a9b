import { actionsView, mistypedKeys } from "./actions.js";
import { dataView } from "./data.js";
import { h } from "./dom.js";
import { optionsView } from "./fit.js";
import { formView } from "./form.js";
import { frame, lineBadge } from "./frame.js";
import { connect } from "./kernel.js";
import { keepMemento } from "./memento.js";
import { noticeView } from "./message.js";
import { monitorView } from "./monitor.js";
import { planView } from "./plan.js";
import { resultsView } from "./results.js";
import { runsView } from "./runs.js";
import { scriptView } from "./script.js";
import { tabSet } from "./tabs.js";

// Running the cell again gives a new form, so the old one's contents are offered first.
function rescueView(kernel, script) {
  const edits = script.edits();
  const download = edits !== null && h("a.file", { href: `data:text/x-python;charset=utf-8,${encodeURIComponent(edits.toWellFormed())}`, download: "train.py" }, "Download your edited script");
  return [download, h("details.rescue", {}, h("summary", {}, "The form's settings, as Python for that cell"), h("pre.python", {}, kernel.get("form").python))];
}

function workbenchView(kernel) {
  const [form, plan, script] = [formView(kernel), planView(kernel), scriptView(kernel)];
  const actions = actionsView(kernel, () => {
    const [mistyped] = mistypedKeys(kernel.get("form"));
    tabs.choose("setup");
    if (mistyped) form.reveal(mistyped);
    else plan.querySelector(".wb-problems").scrollIntoView({ block: "nearest" });
  });
  const tabs = tabSet(
    {
      setup: ["Set up", [h("div.setup", {}, form.element, plan), dataView(kernel), optionsView(kernel)]],
      script: ["Script", script.element],
      monitor: ["Monitor", monitorView(kernel, "Nothing to watch yet. Launch a job, or pick one under Runs.")],
      runs: ["Runs", runsView(kernel)],
      results: ["Results", resultsView(kernel)],
    },
    (name) => kernel.send("tab", { name }),
    (name) => {
      actions.hidden = name !== "setup" && name !== "script";
      // The header may be far down a long tab, and the next tab should be seen from its top.
      if (header.getBoundingClientRect().top > root.getBoundingClientRect().top + 2) root.scrollIntoView();
    },
  );
  kernel.receive("tab", ({ name }) => tabs.show(name));
  kernel.watch(["monitor", "line"], ({ status }, line) => tabs.button("monitor").toggleAttribute("data-live", ["running", "stopping"].includes(status) && line !== "lost"));
  const header = h("header.header", {}, h("div.tab-row", {}, tabs.list, lineBadge(kernel), h("span.muted", {}, kernel.get("layout").hardware)), actions, noticeView(kernel, "top"));
  const root = frame(kernel, header, tabs.panels, () => rescueView(kernel, script));
  root.addEventListener("workbench-reveal", ({ detail: key }) => (tabs.choose("setup"), form.reveal(key)));
  tabs.show(kernel.get("tab"));
  return root;
}

export default {
  render({ model, el }) {
    const kernel = connect(model);
    el.append(workbenchView(kernel));
    keepMemento(kernel);
    return kernel.close;
  },
};
