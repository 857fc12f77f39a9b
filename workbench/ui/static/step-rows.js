// The rows that one step trained on.
import { pageTurner, rowsTable } from "./cells.js";
import { callout, h, pending, redraw } from "./dom.js";
import { prose } from "./message.js";

export function stepRowsView(kernel) {
  const ask = (step, start = 0) => kernel.send("step_rows", { folder: kernel.get("monitor").folder, step, start });
  const number = h("input.input", { type: "number", min: 1, "aria-label": "Step whose rows to show", onchange: () => number.value && ask(Math.trunc(number.value)) });
  const turner = pageTurner((start) => ask(kernel.get("step_rows").step, start));
  const [owner, content] = [h("span.muted"), h("div.stack")];
  const title = h("div.buttons", {}, h("span.caption", {}, "The rows of step"), number, owner);
  const close = h("button.link", { onclick: () => ask(null) }, "Close");
  const root = h("section.step-rows", {}, h("div.spread", {}, title, h("div.buttons", {}, turner.element, close)), content);
  let shown = null;
  kernel.watch(["step_rows", "monitor"], (rows, run) => {
    const wasHidden = root.hidden;
    root.hidden = !rows.folder || rows.folder !== run.folder;
    if (root.hidden || (rows === shown && !wasHidden)) return;
    const isSameStep = !wasHidden && rows.step === shown?.step;
    shown = rows;
    number.value = rows.step;
    if (rows.busy && isSameStep) return; // Only the page turns, which takes no time.
    turner.show(rows.page);
    redraw(owner, rows.step > 0 && rows.step <= run.first_step ? "taken before the fork" : "", String);
    redraw(content, rows, ({ busy, error, notes = [], table }) => [
      busy && pending("Reading the data…"),
      error && callout("error", h("p", {}, prose(error))),
      notes.map((note) => callout("note", h("p", {}, prose(note)))),
      table && rowsTable(table),
    ]);
  });
  return root;
}
