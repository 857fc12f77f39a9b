import { mistypedKeys } from "./actions.js";
import { h, redraw } from "./dom.js";
import { noticeView, prose } from "./message.js";
import { meter } from "./meter.js";

export function fitView(kernel) {
  const [meters, reason] = [h("div.meters"), h("p.reason")];
  const fastest = h("button.button", { onclick: () => kernel.send("fastest") }, "Find the fastest that fits");
  const root = h("section.fit", {}, h("h4", {}, "Will it fit?"), meters, reason, fastest, noticeView(kernel, "fit"));
  kernel.watch(["fit", "plan", "form"], (fit, plan, form) => {
    root.hidden = !fit.bars;
    redraw(meters, fit.bars, (bars) => bars?.map(meter));
    redraw(reason, plan.reason ?? [], prose);
    meters.toggleAttribute("data-stale", Boolean(fit.stale) || mistypedKeys(form).length > 0);
    reason.toggleAttribute("data-stale", Boolean(plan.pending) || mistypedKeys(form).length > 0);
  });
  return root;
}

export function optionsView(kernel) {
  const body = h("div.table");
  const note =
    "Each strategy is shown with its fastest settings that fit. Throughput is a rough estimate. The largest micro-batch size and the longest input assume activation checkpointing, unless you have turned it off.";
  const root = h("details.fold.options", {}, h("summary", {}, "Every strategy side by side"), h("p.muted", {}, note), body);
  const row = ({ cells, fits, chosen, changes }) => {
    const use = h("button.link", { onclick: () => kernel.send("change", { changes }), "aria-label": `Use ${cells[0]}` }, "Use");
    return h("tr", { "data-fits": fits, "data-chosen": chosen }, cells.map((cell) => h("td", {}, cell)), h("td", {}, chosen ? "In use" : use));
  };
  kernel.watch(["plan", "script"], ({ options, pending }, script) => {
    root.hidden = !options || script.edited;
    body.toggleAttribute("data-stale", Boolean(pending));
    redraw(body, options, () => {
      const head = options && h("thead", {}, h("tr", {}, [...options.columns, ""].map((title) => h("th", {}, title))));
      return options && h("table", {}, head, h("tbody", {}, options.rows.map(row)));
    });
  });
  return root;
}
