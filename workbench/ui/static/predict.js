// The Predict section.
import { rowsTable } from "./cells.js";
import { labelled, textBox, unlabelled, workStatus } from "./controls.js";
import { h, redraw } from "./dom.js";
import { prose } from "./message.js";
import { pathPicker } from "./picker.js";

export function predictView(kernel, request) {
  const [texts, output] = [h("div"), h("div.stack")];
  const file = textBox({ placeholder: "A file with the same columns" });
  const typed = () => Object.fromEntries([...texts.querySelectorAll("textarea")].map((area) => [area.name, area.value]));
  const forText = h("button.button.primary", { onclick: () => request("text", { row: typed() }) }, "Predict");
  const forFile = h("button.button", { onclick: () => request("file", { file: file.value }) }, "Predict for the file");
  const inputs = h(
    "div.narrow",
    {},
    h("section", {}, h("h4", {}, "Type a text"), texts, unlabelled(forText)),
    h("section.section", {}, h("h4", {}, "Or pick a file"), labelled("File", pathPicker(kernel, file)), unlabelled(forFile)),
  );
  function draw({ about, doing, error, table: result }) {
    redraw(texts, about.inputs, (names) => names.map((name) => labelled(name, h("textarea.input", { name, rows: 2 }))));
    forText.disabled = forFile.disabled = Boolean(doing);
    redraw(output, [doing, error, result], () => [workStatus({ doing, error }), result?.caption.length > 0 && h("p.muted", {}, prose(result.caption)), result && rowsTable(result)]);
  }
  return { element: h("div.stack.predict", {}, inputs, output), draw };
}
