import { callout, h, redraw, table, uniqueId } from "./dom.js";
import { pathSuggestions } from "./suggest.js";

function labelled(title, control, ...rest) {
  control.id = uniqueId();
  return h("div.field", {}, h("label.label", { for: control.id }, title), h("div", {}, control, ...rest));
}

function probabilityBars({ bars, more }) {
  const lines = bars.map(([name, probability]) => [
    h("span", { title: name }, name),
    h("div", {}, h("div.label-bar", { style: `width: ${100 * probability}%` })),
    h("span.muted", {}, probability.toFixed(3)),
  ]);
  return [h("div.labels", {}, lines), more > 0 && h("p.muted", {}, `and ${more} more`)];
}

function markedText({ parts }) {
  const span = ({ text, label, probability }) => h("mark.span", {}, text, h("small", {}, `${label} ${probability.toFixed(2)}`));
  return parts.map((part) => ("label" in part ? span(part) : part.text));
}

function resultCell(cell) {
  if (typeof cell === "string") return cell;
  return cell.bars ? probabilityBars(cell) : markedText(cell);
}

export function predictView(kernel) {
  const select = h("select.input", { onchange: () => kernel.send("pick_model", { folder: select.value }) });
  const [texts, output] = [h("div"), h("div.stack")];
  const file = h("input.input", { type: "text", placeholder: "A file with the same columns", autocomplete: "off" });
  const forText = h("button.button.primary", {
    onclick() {
      const row = Object.fromEntries([...texts.querySelectorAll("textarea")].map((area) => [area.name, area.value]));
      kernel.send("predict_text", { folder: select.value, row });
    },
  }, "Predict");
  const forFile = h("button.button", {
    onclick: () => kernel.send("predict_file", { folder: select.value, file: file.value }),
  }, "Predict for the file");
  const empty = h("p.empty", {}, "No run has saved a model yet. A run saves one when it finishes or is stopped.");
  const body = h(
    "div.predict",
    {},
    labelled("Run", select),
    h("section.section", {}, h("h4", {}, "Type a text"), texts, h("div.field", {}, h("span"), h("div", {}, forText))),
    h("section.section", {}, h("h4", {}, "Or pick a file"), labelled("File", file, pathSuggestions(kernel, file)), h("div.field", {}, h("span"), h("div", {}, forFile))),
    output,
  );
  kernel.watch(["models", "prediction"], (trained, prediction) => {
    body.hidden = !trained.length;
    empty.hidden = !body.hidden;
    redraw(select, trained.map(({ folder }) => folder), () => trained.map(({ folder, name }) => h("option", { value: folder }, name)));
    if (prediction.folder) select.value = prediction.folder;
    redraw(texts, prediction.inputs ?? [], (names) => names.map((name) => labelled(name, h("textarea.input", { name, rows: 2 }))));
    forText.disabled = forFile.disabled = Boolean(prediction.busy) || !prediction.inputs;
    redraw(output, prediction, ({ busy, inputs, error, table: result }) => [
      busy && inputs && h("div.readiness", { "data-state": "pending", role: "status" }, "Loading the model in a fresh process…"),
      error && callout("error", h("pre", {}, error)),
      result?.caption && h("p.muted", {}, result.caption),
      result && table(result.columns, result.rows.map((row) => row.map(resultCell))),
    ]);
  });
  return h("div", {}, empty, body);
}
