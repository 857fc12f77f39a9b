import { mistypedKeys } from "./actions.js";
import { fill, h, redraw, uniqueId } from "./dom.js";
import { noticeView, prose } from "./message.js";
import { pathPicker } from "./picker.js";

// Saving and loading the form's settings, importing a DeepSpeed config, and copying the settings as Python.
export function settingsFileView(kernel) {
  const [id, help] = [uniqueId(), uniqueId()];
  const path = h("input.input", { id, type: "text", spellcheck: "false", autocomplete: "off", "aria-describedby": help });
  const button = (action, title) => h("button.button", { onclick: () => kernel.send(action, { path: path.value }) }, title);
  const [code, copied] = [h("pre.python", { hidden: true, tabindex: 0, "aria-label": "The form as Python" }), h("span.muted", { role: "status" })];

  async function copy() {
    const { values } = kernel.get("form");
    code.hidden = mistypedKeys({ values }).length > 0;
    if (code.hidden) return fill(copied, prose(values[mistypedKeys({ values })[0]].mistake), " Correct it first.");
    try {
      await navigator.clipboard.writeText(code.textContent);
      copied.textContent = "Copied.";
    } catch {
      // Browsers give the clipboard only to pages on https or localhost.
      getSelection().selectAllChildren(code);
      copied.textContent = "Press Ctrl+C to copy it.";
    }
  }

  kernel.watch(["form"], ({ python, values }) => {
    copied.textContent = "";
    code.hidden ||= mistypedKeys({ values }).length > 0;
    redraw(code, python, String);
  });
  const showPath = () => (path.value = kernel.get("settings_path"));
  kernel.watch(["settings_path"], showPath);
  kernel.receive("settings_path", showPath);
  const buttons = [button("save_spec", "Save"), button("load_spec", "Load"), h("button.button", { onclick: copy }, "Copy as Python")];
  return h(
    "div.field.settings-file",
    {},
    h("label.label", { for: id }, "Settings file"),
    h("div.settings-file-row", {}, pathPicker(kernel, path), buttons, copied),
    h("div.help", { id: help }, "Save the form as TOML, or update such a file and keep its comments. Load one, or a DeepSpeed config in JSON."),
    noticeView(kernel, "settings"),
    code,
  );
}
