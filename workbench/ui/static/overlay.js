// The curves of the selected runs, overlaid. The swatches in the table are their legend.
import { COLOURS, curve, liveCharts } from "./charts.js";
import { h, redraw } from "./dom.js";

const DASHES = ["solid", "dash", "dot", "dashdot"];

export function lineStyle(slot) {
  return { color: COLOURS[slot % COLOURS.length], dash: DASHES[Math.floor(slot / COLOURS.length) % DASHES.length], width: 1.6 };
}

// Plotly interprets some HTML tags in a name.
const plotlyText = (text) => text.replaceAll("&", "&amp;").replaceAll("<", "&lt;");

// `slots` maps each picked folder to its line style's number.
export function overlayView(kernel, slots) {
  const canvases = ["loss", "validation"].map((name) => h("div.overlay-plot", { "data-overlay": name }));
  const metric = h("select.caption-choice", { "aria-label": "Validation metric", onchange: () => draw() });
  const root = h(
    "div.overlay",
    {},
    h("figure.chart", {}, h("figcaption", {}, "Training loss"), canvases[0]),
    h("figure.chart", {}, h("figcaption", {}, "Validation ", metric), canvases[1]),
  );
  const chart = (canvas, unit, pointsOf, extra) => ({
    canvas,
    unit,
    traces: kernel.get("overlay").flatMap((run) => {
      const [points, line] = [pointsOf(run), lineStyle(slots.get(run.folder))];
      return points && slots.has(run.folder) ? [curve(points, plotlyText(run.name), line.color, { line, ...extra })] : [];
    }),
    legend: false,
    hovermode: slots.size > 8 ? "closest" : "x unified",
    revision: metric.value,
  });
  const draw = liveCharts(kernel, root, () => [
    chart(canvases[0], "Loss", (run) => run.loss),
    chart(canvases[1], plotlyText(`Validation ${metric.selectedOptions[0]?.text ?? "loss"}`), (run) => Object.hasOwn(run.validation, metric.value) && run.validation[metric.value], { mode: "lines+markers" }),
  ]);
  kernel.watch(["overlay"], (runs) => {
    const [names, chosen] = [[...new Map(runs.flatMap((run) => Object.entries(run.metrics)))], metric.value];
    redraw(metric, names, () => names.map(([name, words]) => h("option", { value: name, selected: name === chosen }, words)));
    metric.hidden = !names.length;
    root.hidden = !runs.length;
    draw();
  });
  return root;
}
