// The sortable table of runs. Rows are kept and updated cell by cell, so that a live run's numbers never replace an
// element while it is being clicked.
import { fill, h, redraw, statusBadge } from "./dom.js";
import { lineStyle } from "./overlay.js";

const ROWS_AT_FIRST = 200;
const byText = new Intl.Collator("en", { numeric: true }).compare;

function sortedRows({ rows, columns }, { title, descending }) {
  const column = columns.findIndex((candidate) => candidate.title === title);
  const valueOf = { Run: (row) => row.name, Status: (row) => row.status }[title] ?? (column >= 0 && ((row) => row.cells[column][1]));
  if (!valueOf) return rows;
  return rows.toSorted((first, second) => {
    const [a, b] = [valueOf(first), valueOf(second)];
    if (a === null || b === null) return (a === null) - (b === null); // Blanks come last either way.
    return (typeof a === "number" && typeof b === "number" ? a - b : byText(String(a), String(b))) * (descending ? -1 : 1);
  });
}

// `picking` has the picked folders as `slots`, and `set(folders, picked)`.
export function runTable(kernel, picking) {
  const [head, body] = [h("tr"), h("tbody")];
  const more = h("button.link", { onclick: () => ((limit = Infinity), draw()) });
  const all = h("input", { type: "checkbox", "aria-label": "Pick all runs", onchange: () => picking.set(ordered().map(({ folder }) => folder), all.checked) });
  const ordered = () => sortedRows(kernel.get("runs"), order);
  let order = {};
  let limit = ROWS_AT_FIRST;
  let lines = new Map();

  function heading({ title, kind }) {
    const onclick = () => {
      order = { title, descending: order.title === title && !order.descending };
      draw();
    };
    const direction = order.title === title && (order.descending ? "descending" : "ascending");
    return h("th", { "data-kind": kind, "aria-sort": direction }, h("button.sort", { onclick }, title));
  }

  function newLine({ folder, name }) {
    const box = h("input", { type: "checkbox", "aria-label": `Pick ${name}`, onchange: () => picking.set([folder], box.checked) });
    const open = h("button.link", { onclick: () => kernel.send("open", { folder }) }, name);
    const swatch = h("span.swatch");
    return { box, swatch, element: h("tr", {}, h("td", { "data-kind": "pick" }, box), h("td", { "data-kind": "name" }, swatch, open), h("td")) };
  }

  function drawLine({ box, swatch, element }, row, columns) {
    box.checked = picking.slots.has(row.folder);
    const { color, dash } = box.checked ? lineStyle(picking.slots.get(row.folder)) : {};
    swatch.style.borderTop = color ? `3px ${{ solid: "solid", dot: "dotted", dash: "dashed" }[dash] ?? "double"} ${color}` : "";
    redraw(element.cells[2], row.status, statusBadge);
    while (element.cells.length > columns.length + 3) element.deleteCell(-1);
    row.cells.forEach(([text], index) => {
      const cell = element.cells[index + 3] ?? element.insertCell();
      cell.dataset.kind = columns[index].kind;
      cell.title = text.length > 24 ? text : "";
      redraw(cell, text, String);
    });
  }

  function draw() {
    const { columns, rows } = kernel.get("runs");
    if (!rows) return;
    const titles = [{ title: "Run", kind: "name" }, { title: "Status" }, ...columns];
    const focused = [...head.querySelectorAll("button")].findIndex((button) => button.matches(":focus"));
    redraw(head, [titles, order], () => [h("th", { "data-kind": "pick" }, all), titles.map(heading)]);
    head.querySelectorAll("button")[focused]?.focus();
    const shown = ordered().slice(0, limit);
    lines = new Map(shown.map((row) => [row.folder, lines.get(row.folder) ?? newLine(row)]));
    for (const row of shown) drawLine(lines.get(row.folder), row, columns);
    redraw(body, [...lines.keys()], () => [...lines.values()].map(({ element }) => element));
    all.checked = rows.length > 0 && picking.slots.size === rows.length;
    all.indeterminate = picking.slots.size > 0 && !all.checked;
    more.hidden = rows.length <= limit;
    fill(more, `Show all ${rows.length.toLocaleString("en")} runs`);
  }

  return { draw, ordered, element: h("div", {}, h("div.table.run-table", {}, h("table", {}, h("thead", {}, head), body)), more) };
}
