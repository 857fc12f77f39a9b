// The Scores section.
import { textBox, workStatus } from "./controls.js";
import { callout, h, redraw, table } from "./dom.js";
import { prose } from "./message.js";
import { pathPicker } from "./picker.js";
import { beforeAndAfter } from "./scores.js";

export function evaluationView(kernel, request) {
  const [comparison, output] = [h("div.stack"), h("div.stack")];
  const file = textBox({ "aria-label": "File to score on", placeholder: "A file with the same columns, or none for the validation rows" });
  const score = h("button.button", { onclick: () => request("evaluate", { file: file.value }) }, "Score");
  const another = h("section.section", {}, h("h4", {}, "Score the saved model on another file"), h("div.stack", {}, h("div.joined", {}, pathPicker(kernel, file), score), output));
  function draw({ about, doing, error, scored, notes = [] }) {
    redraw(comparison, about, ({ no_comparison: why, has_model: hasModel, others }) => [
      why ? callout("note", h("p", {}, `There is no before and after to show. ${why}`, hasModel && " You can still score its model on any file, below.")) : beforeAndAfter(about),
      others.rows.length > 0 && h("section.section", {}, h("h4", {}, why ? "The run's last scores" : "Test sets"), table(others.columns, others.rows)),
    ]);
    another.hidden = !about.has_model;
    score.disabled = Boolean(doing);
    redraw(output, [doing, error, scored, notes], () => [workStatus({ doing, error }), notes.map((note) => callout("note", h("p", {}, prose(note)))), scored && table(scored.columns, scored.rows)]);
  }
  return { element: h("div.evaluation", {}, comparison, another), draw };
}
