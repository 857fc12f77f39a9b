// The monitor's charts: three that every run has, and one for each custom metric that its script logs.
import { COLOURS, curve, liveCharts } from "./charts.js";
import { h, redraw } from "./dom.js";

function trainingAndValidation(training, validation) {
  return { traces: [curve(training, "training", COLOURS[0]), curve(validation, "validation", COLOURS[1], { mode: "lines+markers" })] };
}

const CHARTS = {
  loss: {
    title: "Loss",
    describe: ({ loss, validation }) => trainingAndValidation(loss, validation),
  },
  memory: {
    title: "Memory per device, GiB",
    describe: ({ memory, capacity, predicted }) => ({
      traces: memory.map((points, rank) => curve(points, `rank ${rank}`, COLOURS[rank % COLOURS.length])),
      levels: [
        { label: "capacity", value: capacity, dash: "dash" },
        { label: "predicted", value: predicted, dash: "dot", colour: COLOURS[3] },
      ],
      top: Math.max(capacity ?? 0, predicted ?? 0, ...memory.map((points) => Math.max(...points.y))),
    }),
  },
  tflops: {
    title: "TFLOPS per device",
    describe: ({ tflops }) => ({ traces: [curve(tflops, "TFLOPS", COLOURS[2])], top: Math.max(0, ...tflops.y) }),
  },
};

// The title is a caption of our own. Plotly would interpret some HTML in a metric's name, so it never gets the name.
function chartFigure(title, canvas) {
  return h("figure.chart", {}, h("figcaption", { title }, title), canvas);
}

export function plotsView(kernel) {
  const builtIn = Object.entries(CHARTS).map(([name, chart]) => ({ ...chart, canvas: h("div.plot", { "data-plot": name }) }));
  const [customCharts, leftOut] = [h("div.custom-plots"), h("p.muted.left-out")];
  const root = h("div.all-plots", {}, h("div.plots", {}, builtIn.map(({ title, canvas }) => chartFigure(title, canvas))), customCharts, leftOut);
  let canvases = new Map(); // By metric. A chart keeps its canvas, and so its zoom, when another metric appears.

  const draw = liveCharts(kernel, root, () => {
    const data = kernel.get("plots");
    if (!data.loss) return [];
    const charts = [
      ...builtIn.map(({ canvas, describe }) => ({ canvas, ...describe(data) })),
      // The legend is always shown, because a single curve could be either training or validation.
      ...data.custom.map(({ name, training, validation }) => ({ canvas: canvases.get(name), legend: true, ...trainingAndValidation(training, validation) })),
    ];
    return charts.map((chart) => ({ ...chart, revision: data.run }));
  });
  kernel.watch(["plots"], ({ custom = [], left_out: note = "" }) => {
    canvases = new Map(custom.map(({ name }) => [name, canvases.get(name) ?? h("div.plot", { "data-metric": name })]));
    redraw(customCharts, [...canvases.keys()], () => custom.map(({ name, title }) => chartFigure(title, canvases.get(name))));
    redraw(leftOut, note, String);
    draw();
  });
  return root;
}
