import { COLOURS, curve, liveCharts } from "./charts.js";
import { h } from "./dom.js";

const CHARTS = {
  loss: {
    title: "Loss",
    describe: (data) => ({
      traces: [curve(data.loss, "training", COLOURS[0]), curve(data.validation, "validation", COLOURS[1], { mode: "lines+markers" })],
    }),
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

export function plotsView(kernel) {
  const charts = Object.values(CHARTS);
  const canvases = Object.keys(CHARTS).map((name) => h("div.plot", { "data-plot": name }));
  const root = h("div.plots", {}, charts.map(({ title }, index) => h("figure.chart", {}, h("figcaption", {}, title), canvases[index])));
  const draw = liveCharts(kernel, root, canvases, () => {
    const data = kernel.get("plots");
    return data.loss && charts.map(({ describe }) => ({ ...describe(data), revision: data.run }));
  });
  kernel.watch(["plots"], draw);
  return root;
}
