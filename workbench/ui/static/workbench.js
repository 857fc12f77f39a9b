import { dataView } from "./data.js";
import { h, uniqueId } from "./dom.js";
import { optionsView } from "./fit.js";
import { formView } from "./form.js";
import { frame, noticeView } from "./frame.js";
import { connect } from "./kernel.js";
import { monitorView } from "./monitor.js";
import { planView } from "./plan.js";
import { predictView } from "./predict.js";
import { runsView } from "./runs.js";
import { scriptView } from "./script.js";

const TABS = {
  setup: ["Set up", (kernel) => [h("div.setup", {}, formView(kernel), planView(kernel)), optionsView(kernel), dataView(kernel)]],
  script: ["Script", scriptView],
  monitor: ["Monitor", (kernel) => monitorView(kernel, "Nothing to watch yet. Launch a job, or pick one under Runs.")],
  runs: ["Runs", runsView],
  predict: ["Predict", predictView],
};

function workbenchView(kernel) {
  const tabs = Object.entries(TABS).map(([name, [title, view]]) => {
    const panel = h("div.panel", { role: "tabpanel", id: uniqueId(), "aria-label": title }, view(kernel));
    const button = h("button.tab", { role: "tab", "aria-controls": panel.id, onclick: () => choose(name) }, title);
    return { name, button, panel };
  });

  // The browser switches tabs by itself, so that it does not wait for a busy kernel.
  function show(chosen) {
    for (const { name, button, panel } of tabs) {
      button.setAttribute("aria-selected", name === chosen);
      button.tabIndex = name === chosen ? 0 : -1;
      panel.hidden = name !== chosen;
    }
  }

  function choose(name) {
    show(name);
    kernel.send("tab", { name });
  }

  function onkeydown(event) {
    const at = tabs.findIndex(({ button }) => button === event.target);
    const to = { ArrowLeft: at - 1, ArrowRight: (at + 1) % tabs.length, Home: 0, End: -1 }[event.key];
    if (to === undefined) return;
    event.preventDefault();
    choose(tabs.at(to).name);
    tabs.at(to).button.focus();
  }

  show(kernel.get("tab"));
  kernel.receive("tab", ({ name }) => show(name));
  const monitorTab = tabs.find(({ name }) => name === "monitor").button;
  kernel.watch(["monitor"], ({ status }) => monitorTab.toggleAttribute("data-live", status === "running" || status === "stopping"));
  const tabList = h("div.tabs", { role: "tablist", onkeydown }, tabs.map(({ button }) => button));
  const header = h("header.header", {}, tabList, h("span.muted", {}, kernel.get("layout").hardware));
  return frame(header, noticeView(kernel), tabs.map(({ panel }) => panel));
}

export default {
  render({ model, el }) {
    const kernel = connect(model);
    el.append(workbenchView(kernel));
    return kernel.close;
  },
};
