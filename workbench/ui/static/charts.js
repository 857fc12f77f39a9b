// What the monitor's plots and the comparison of runs share.
import { loadLibrary } from "./server.js";

// Legible on white and on black. Neighbours are far apart in hue, and a cool colour follows each warm one.
export const COLOURS = ["#2f8ae0", "#ee8a1d", "#1fa588", "#c263b8", "#a08a3c", "#5cc8e0", "#d9534f", "#8a7be0"];

export function curve(points, name, colour, extra = {}) {
  const mode = points.x.length === 1 ? "markers" : "lines";
  return { ...points, name, mode, line: { color: colour, width: 1.6 }, marker: { color: colour, size: 6 }, ...extra };
}

// A level is a horizontal line with a label in the margin. The labels are shifted apart, so that both can be read when
// two levels are close.
function levelMarks(levels, muted) {
  const drawn = levels.filter(({ value }) => value).sort((a, b) => b.value - a.value);
  return {
    shapes: drawn.map(({ value, dash }) => (
      { type: "line", xref: "paper", x0: 0, x1: 1, y0: value, y1: value, line: { color: muted, width: 1.2, dash } }
    )),
    annotations: drawn.map(({ label, value }, index) => ({
      text: `${label} ${value.toPrecision(3)}`,
      font: { size: 10, color: muted },
      showarrow: false,
      xref: "paper",
      x: 1,
      xanchor: "left",
      y: value,
      yshift: drawn.length > 1 ? [5, -5][index] : 0,
    })),
  };
}

function chartLayout(element, { traces, unit, top, levels = [], legend, hovermode = "x unified", revision }) {
  const style = getComputedStyle(element);
  const [muted, grid, paper, ink] = ["muted", "line", "paper", "ink"].map((key) => style.getPropertyValue(`--wb-${key}`).trim());
  const axis = { gridcolor: grid, linecolor: grid, zeroline: false, automargin: true, separatethousands: true };
  const title = (text) => ({ text, standoff: 6, font: { size: 11 } });
  const lastStep = Math.max(0, ...traces.map((trace) => trace.x.at(-1)));
  return {
    width: element.clientWidth,
    height: element.clientHeight,
    margin: { l: 52, r: levels.some(({ value }) => value) ? 88 : 12, t: 24, b: 36 },
    font: { family: style.fontFamily, size: 11, color: muted },
    paper_bgcolor: "transparent",
    plot_bgcolor: "transparent",
    xaxis: { ...axis, title: title("Step"), tickformat: ",d", showgrid: false, showline: true, rangemode: "tozero", dtick: lastStep < 8 ? 1 : undefined },
    yaxis: { ...axis, title: title(unit), exponentformat: "e", hoverformat: ",.4r", nticks: 6, ...(top ? { range: [0, top * 1.12] } : {}) },
    ...levelMarks(levels, muted),
    showlegend: legend ?? (traces.length > 1 && traces.length <= 4),
    legend: { orientation: "h", x: 1, xanchor: "right", y: 1, yanchor: "bottom" },
    hovermode,
    hoverlabel: { bgcolor: paper, bordercolor: grid, font: { color: ink }, namelength: -1 },
    uirevision: revision, // Keeps the user's zoom while points arrive.
  };
}

// `describe` returns the charts to draw, each with its `canvas` and the `unit` of its upright axis. Returns the function that redraws them.
export function liveCharts(kernel, root, describe) {
  let plotly = null;
  let canvases = [];
  let scheduled = false;

  // However fast data arrives, only the newest is drawn. Nothing is drawn while the charts are hidden and have no
  // width.
  async function draw() {
    if (scheduled || !root.clientWidth) return;
    scheduled = true;
    plotly ??= await loadLibrary(kernel, "plotly");
    await new Promise(requestAnimationFrame);
    scheduled = false;
    if (!root.clientWidth) return;
    const [charts, previous] = [describe(), canvases];
    canvases = charts.map(({ canvas }) => canvas);
    previous.filter((canvas) => !canvases.includes(canvas)).forEach((canvas) => plotly.purge(canvas));
    for (const chart of charts) {
      const [element, traces] = [chart.canvas, chart.traces.filter((trace) => trace.x.length)];
      element.toggleAttribute("data-empty", !traces.length);
      plotly.react(element, traces, chartLayout(element, { ...chart, traces }), { displayModeBar: false });
      element.removeAllListeners("plotly_click");
      if (chart.onClick) element.on("plotly_click", chart.onClick);
    }
  }

  const size = new ResizeObserver(draw);
  const theme = new MutationObserver(draw);
  size.observe(root);
  theme.observe(document.body, { attributeFilter: ["data-jp-theme-name", "data-vscode-theme-kind"] });
  kernel.onClose(() => {
    size.disconnect();
    theme.disconnect();
    canvases.forEach((element) => plotly?.purge(element));
  });
  return draw;
}
