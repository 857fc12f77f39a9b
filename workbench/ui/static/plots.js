import { h } from "./dom.js";
import { loadPlotly } from "./server.js";

// Legible on white and on black, and to colour-blind readers.
const COLOURS = ["#2f8ae0", "#ee8a1d", "#1fa588", "#c263b8", "#d9534f", "#8a7be0", "#a08a3c", "#5cb8d6"];

function curve(points, name, colour, extra = {}) {
  const mode = points.x.length === 1 ? "markers" : "lines";
  return { ...points, name, mode, line: { color: colour, width: 1.6 }, marker: { color: colour, size: 6 }, ...extra };
}

function capacityLine(capacity, colour) {
  const label = { text: "capacity", textposition: "start", yanchor: "top", font: { size: 10, color: colour } };
  const line = { color: colour, width: 1, dash: "dash" };
  return { type: "line", xref: "paper", x0: 0, x1: 1, y0: capacity, y1: capacity, line, label };
}

const CHARTS = {
  loss: {
    title: "Loss",
    traces: (data) => [
      curve(data.loss, "training", COLOURS[0]),
      curve(data.validation, "validation", COLOURS[1], { mode: "lines+markers" }),
    ],
  },
  memory: {
    title: "Memory per device, GiB",
    traces: (data) => data.memory.map((points, rank) => curve(points, `rank ${rank}`, COLOURS[rank % COLOURS.length])),
    top: (data) => Math.max(data.capacity ?? 0, ...data.memory.map((points) => Math.max(...points.y))),
  },
  tflops: {
    title: "TFLOPS per device",
    traces: (data) => [curve(data.tflops, "TFLOPS", COLOURS[2])],
    top: (data) => Math.max(0, ...data.tflops.y),
  },
};

function chartLayout(name, data, element, traceCount) {
  const style = getComputedStyle(element);
  const [muted, grid, paper] = ["--wb-muted", "--wb-line", "--wb-paper"].map((key) => style.getPropertyValue(key).trim());
  const axis = { gridcolor: grid, linecolor: grid, zeroline: false, automargin: true };
  const top = CHARTS[name].top?.(data);
  const lastStep = data.loss.x.at(-1) ?? 0;
  return {
    width: element.clientWidth,
    height: element.clientHeight,
    margin: { l: 44, r: 12, t: 24, b: 28 },
    font: { family: style.fontFamily, size: 11, color: muted },
    paper_bgcolor: "transparent",
    plot_bgcolor: "transparent",
    xaxis: { ...axis, showgrid: false, showline: true, rangemode: "tozero", dtick: lastStep < 8 ? 1 : undefined },
    yaxis: { ...axis, nticks: 6, ...(top ? { range: [0, top * 1.12] } : {}) },
    shapes: name === "memory" && data.capacity ? [capacityLine(data.capacity, muted)] : [],
    showlegend: traceCount > 1 && traceCount <= 4,
    legend: { orientation: "h", x: 1, xanchor: "right", y: 1, yanchor: "bottom" },
    hovermode: "x unified",
    hoverlabel: { bgcolor: paper, bordercolor: grid },
    uirevision: data.run, // Keeps the user's zoom while points arrive.
  };
}

export function plotsView(kernel) {
  const canvases = Object.fromEntries(Object.keys(CHARTS).map((name) => [name, h("div.plot", { "data-plot": name })]));
  const figures = Object.entries(CHARTS).map(([name, { title }]) => h("figure.chart", {}, h("figcaption", {}, title), canvases[name]));
  const root = h("div.plots", {}, figures);
  let plotly = null;
  let scheduled = false;

  // However fast data comes, only the newest is drawn; and nothing is drawn while hidden, when there is no width.
  async function draw() {
    if (scheduled || !root.clientWidth) return;
    scheduled = true;
    plotly ??= await loadPlotly(kernel);
    await new Promise(requestAnimationFrame);
    scheduled = false;
    const data = kernel.get("plots");
    if (!data.loss || !root.clientWidth) return;
    for (const [name, element] of Object.entries(canvases)) {
      const traces = CHARTS[name].traces(data).filter((trace) => trace.x.length);
      element.toggleAttribute("data-empty", !traces.length);
      plotly.react(element, traces, chartLayout(name, data, element, traces.length), { displayModeBar: false });
    }
  }

  const size = new ResizeObserver(draw);
  const theme = new MutationObserver(draw);
  size.observe(root);
  theme.observe(document.body, { attributeFilter: ["data-jp-theme-name", "data-vscode-theme-kind"] });
  kernel.watch(["plots"], draw);
  kernel.onClose(() => {
    size.disconnect();
    theme.disconnect();
    Object.values(canvases).forEach((element) => plotly?.purge(element));
  });
  return root;
}
