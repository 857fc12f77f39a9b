// The page that ui/report.py writes.
import { h } from "./dom.js";
import { monitorView } from "./monitor.js";

const saved = JSON.parse(document.getElementById("run").textContent);
const noKernel = {
  get: (trait) => saved[trait],
  watch: (traits, draw) => draw(...traits.map((trait) => saved[trait])),
  onClose() {},
  send() {},
};
globalThis.workbenchLibraries = { plotly: globalThis.Plotly };
const settings = saved.spec && h("details.fold", {}, h("summary", {}, "Settings"), h("pre.log", {}, saved.spec));
document.getElementById("without-scripts").replaceWith(h("div.root", {}, h("div.panel.stack", {}, monitorView(noKernel, ""), settings)));
