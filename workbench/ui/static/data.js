import { h, redraw, table } from "./dom.js";
import { rowsView } from "./rows.js";

function panel(title, ...children) {
  return h("div.card", {}, h("div.caption", {}, title), ...children);
}

function labelCounts({ labels, labels_title: title, more_labels: more }) {
  const most = Math.max(...labels.map(([, rows]) => rows), 1);
  const lines = labels.map(([name, rows]) => [
    h("span", { title: name }, name),
    h("div", {}, h("div.label-bar", { style: `width: ${(100 * rows) / most}%` })),
    h("span.muted", {}, rows.toLocaleString("en")),
  ]);
  return panel(title, h("div.labels", {}, lines), more > 0 && h("p.muted", {}, `and ${more} more`));
}

function tokenLengths({ bars, longest, summary }) {
  const most = Math.max(...bars.map(({ rows }) => rows));
  const columns = bars.map(({ rows, tokens, cut }) =>
    h("div", { style: `height: ${rows && Math.max((100 * rows) / most, 3)}%`, title: `${tokens} tokens: ${rows} rows`, "data-cut": cut }),
  );
  const scale = h("div.spread.scale", {}, h("span", {}, "0"), h("span", {}, longest.toLocaleString("en")));
  return panel("Tokens per row", h("div.histogram", { "aria-hidden": "true" }, columns), scale, h("p.muted", {}, summary));
}

export function firstRowsView(kernel) {
  const root = h("div.first-rows");
  kernel.watch(["plan"], ({ data, pending }) => {
    root.hidden = !data;
    root.toggleAttribute("data-stale", Boolean(pending));
    redraw(root, data && [data.columns, data.roles, data.rows], () => {
      const headings = data?.columns.map((name, index) => [name, data.roles[index] && h("span.role", {}, data.roles[index])]);
      return data && table(headings, data.rows.map((row) => row.map((value) => h("div.clamped", { title: value }, value))));
    });
  });
  return root;
}

// An edited script may read the data in another way, so this is then not shown.
export function dataView(kernel) {
  const cards = h("div.cards");
  const root = h("section.data", {}, h("h4", {}, "Your data"), cards, rowsView(kernel));
  kernel.watch(["plan", "script"], ({ data, pending }, script) => {
    root.hidden = !data?.labels || script.edited;
    root.toggleAttribute("data-stale", Boolean(pending));
    redraw(cards, data, () => [data?.labels?.length > 0 && labelCounts(data), data?.lengths && tokenLengths(data.lengths)]);
  });
  return root;
}
