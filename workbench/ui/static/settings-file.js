import { h, redraw, uniqueId } from "./dom.js";
import { pathSuggestions } from "./suggest.js";

// Saving and loading the form's settings, importing a DeepSpeed config, and copying the settings as Python.
export function settingsFileView(kernel) {
  const [id, help] = [uniqueId(), uniqueId()];
  const path = h("input.input", { id, type: "text", value: "job.toml", spellcheck: "false", autocomplete: "off", "aria-describedby": help });
  const button = (action, title) => h("button.button", { onclick: () => kernel.send(action, { path: path.value }) }, title);
  const [code, copied] = [h("pre.python", { hidden: true, tabindex: 0, "aria-label": "The form as Python" }), h("span.muted", { role: "status" })];

  async function copy() {
    code.hidden = false;
    try {
      await navigator.clipboard.writeText(code.textContent);
      copied.textContent = "Copied.";
    } catch {
      // Browsers give the clipboard only to pages on https or localhost.
      getSelection().selectAllChildren(code);
      copied.textContent = "Press Ctrl+C to copy it.";
    }
  }

  kernel.watch(["form"], ({ python }) => {
    if (python !== code.textContent) copied.textContent = "";
    redraw(code, python, String);
  });
  const buttons = [button("save_spec", "Save"), button("load_spec", "Load"), h("button.button", { onclick: copy }, "Copy as Python")];
  return h(
    "div.field.settings-file",
    {},
    h("label.label", { for: id }, "Settings file"),
    h("div.settings-file-row", {}, path, pathSuggestions(kernel, path), buttons, copied),
    h("div.help", { id: help }, "Save the form as TOML. Load such a file, or a DeepSpeed config in JSON."),
    code,
  );
}
