// The monitor's charts: three that every run has, and one for each custom metric that its script logs.
import { COLOURS, curve, liveCharts } from "./charts.js";
import { h, redraw } from "./dom.js";
import { stepRowsView } from "./step-rows.js";

// A fork's parent has the same colours, but faint.
function trainingAndValidation(own, parent, parentStyle = {}) {
  const pair = ({ training, validation }, prefix, style) => [
    curve(training, `${prefix}training`, COLOURS[0], { meta: "training", ...style }),
    curve(validation, `${prefix}validation`, COLOURS[1], { mode: "lines+markers", cliponaxis: false, ...style }),
  ];
  return { traces: [...pair(own, "", {}), ...(parent ? pair(parent, "parent's ", { opacity: 0.4, ...parentStyle }) : [])] };
}

function showStepRows(kernel, { points }) {
  // The validation before training is at a step that has no rows.
  const step = (points.find(({ data }) => data.meta === "training") ?? points[0]).x;
  if (step > 0) kernel.send("step_rows", { folder: kernel.get("plots").run, step });
}

const CHARTS = {
  loss: {
    title: "Loss",
    describe: ({ run, loss, validation, parent }, kernel) => ({
      ...trainingAndValidation({ training: loss, validation }, parent && { training: parent.loss, validation: parent.validation }),
      unit: "Loss",
      onClick: run && ((click) => showStepRows(kernel, click)),
    }),
  },
  memory: {
    title: "Memory per device",
    describe: ({ memory, capacity, predicted }) => ({
      traces: memory.map((points, rank) => curve(points, `rank ${rank}`, COLOURS[rank % COLOURS.length])),
      unit: "GiB",
      levels: [
        { label: "capacity", value: capacity, dash: "dash" },
        { label: "predicted", value: predicted, dash: "dot" },
      ],
      top: Math.max(capacity ?? 0, predicted ?? 0, ...memory.map((points) => Math.max(...points.y))),
    }),
  },
  tflops: {
    title: "Speed per device",
    describe: ({ tflops }) => ({ traces: [curve(tflops, "TFLOPS", COLOURS[2])], unit: "TFLOPS", top: Math.max(0, ...tflops.y) }),
  },
};

// The title is a caption of our own. Plotly would interpret some HTML in a metric's name, so it never gets the name.
function chartFigure(title, canvas, hint) {
  return h("figure.chart", {}, h("figcaption", { title }, title, hint), canvas);
}

export function plotsView(kernel) {
  const builtIn = Object.entries(CHARTS).map(([name, chart]) => ({ ...chart, canvas: h("div.plot", { "data-plot": name }) }));
  const [customCharts, leftOut] = [h("div.custom-plots"), h("p.muted.left-out")];
  const hint = h("span.chart-hint", {}, "Click a point to see that step's rows");
  const figures = builtIn.map(({ title, canvas }, index) => chartFigure(title, canvas, index === 0 && hint));
  const root = h("div.all-plots", {}, h("div.plots", {}, figures), stepRowsView(kernel), customCharts, leftOut);
  let canvases = new Map(); // By metric. A chart keeps its canvas, and so its zoom, when another metric appears.

  const draw = liveCharts(kernel, root, () => {
    const data = kernel.get("plots");
    if (!data.loss) return [];
    const charts = [
      ...builtIn.map(({ canvas, describe }) => ({ canvas, ...describe(data, kernel) })),
      // The legend is always shown, because a single curve could be either training or validation.
      ...data.custom.map((own) => ({
        canvas: canvases.get(own.name),
        legend: true,
        unit: "Value",
        ...trainingAndValidation(own, data.parent?.custom.find(({ name }) => name === own.name), { showlegend: false }),
      })),
    ];
    return charts.map((chart) => ({ ...chart, revision: data.run }));
  });
  kernel.watch(["plots"], ({ run, custom = [], left_out: note = "" }) => {
    hint.hidden = !run; // A report has no run behind it.
    canvases = new Map(custom.map(({ name }) => [name, canvases.get(name) ?? h("div.plot", { "data-metric": name })]));
    redraw(customCharts, [...canvases.keys()], () => custom.map(({ name, title }) => chartFigure(title, canvases.get(name))));
    redraw(leftOut, note, String);
    draw();
  });
  return root;
}
