// One field of the form. A control shows its value and what the plan says separately, so that a plan that arrives while
// an entry is on its way to the kernel cannot restore the old value.
import { choiceControl } from "./choices.js";
import { h, redraw, uniqueId } from "./dom.js";
import { prose } from "./message.js";
import { enterText, kernelOffer, picker } from "./picker.js";

const containing = (items, text) => items.filter(({ value }) => value.toLowerCase().includes((text ?? "").toLowerCase()));

// `state` has the file's `data`, and the columns that the field holds as `chosen`.
function columnPicker(kernel, { key }, input, state, onTyped) {
  const takesSeveral = () => Array.isArray(state.chosen);
  function offer(text, show) {
    const { columns = [], rows = [] } = state.data ?? {};
    const item = (value, at) => ({ value, detail: rows[0]?.[at], ...(takesSeveral() && { checked: state.chosen.includes(value) }) });
    const items = containing(columns.map(item), takesSeveral() ? text?.split(",").at(-1).trim() : text);
    const none = key === "target" && !text && items.length ? [{ value: "", label: "No target column" }] : [];
    show({ items: [...items, ...none], more: !columns.length && "The data's columns are listed here once it has been read." });
  }
  function onPick({ value, checked }) {
    if (takesSeveral()) state.chosen = checked ? state.chosen.filter((name) => name !== value) : [...state.chosen, value];
    onTyped();
    kernel.send("change", { changes: { [key]: takesSeveral() ? state.chosen : value } });
    list.refresh();
  }
  const list = picker(input, { offer, onPick });
  return list;
}

function textControl(kernel, field, ids, _, { onUpload }) {
  let typing = false;
  const state = {};
  // The browser's change event is not used, since it misses an edit that undoes a picked value.
  function commit() {
    if (typing) kernel.send("type", { key: field.key, text: input.value });
    typing = false;
  }
  const input = h("input.input", { id: ids.control, type: "text", spellcheck: "false", autocomplete: "off", "aria-describedby": ids.help, oninput: () => (typing = true), onblur: commit });
  function onPick({ value, isUpload }) {
    if (isUpload) return onUpload();
    enterText(input, value);
    typing = true;
    commit();
  }
  function suggestionList() {
    if (field.suggests === "column") return columnPicker(kernel, field, input, state, () => (typing = false));
    if (field.suggests === "gpu") return picker(input, { onPick, offer: (text, show) => show({ items: containing([{ value: "", label: field.unset }, ...field.known], text) }) });
    const offer = kernelOffer(kernel, field.suggests, input);
    if (field.key !== "train") return picker(input, { onPick, offer });
    const upload = { value: "", label: "Upload from your computer…", detail: "or drop a file on the form", isUpload: true };
    return picker(input, { onPick, button: "Browse…", offer: (text, show) => offer(text, (found) => show({ ...found, items: text && !text.endsWith("/") ? found.items : [upload, ...found.items] })) });
  }
  // This comes before the list's own listener, so that the first Escape only closes the list.
  input.addEventListener("keydown", ({ key }) => {
    if (key !== "Escape" || input.ariaExpanded === "true") return;
    [typing, input.value] = [false, state.text];
  });
  const list = field.suggests && suggestionList();
  input.addEventListener("keydown", (event) => event.key === "Enter" && !event.defaultPrevented && !event.isComposing && commit());
  return {
    element: list ? list.element : input,
    showValue(value) {
      const text = value.text === "auto" && !value.changed && !value.mistake ? "" : value.text;
      // Setting a box's value clears its undo history, even if the text is the same.
      if (!typing && input.value !== text) input.value = text;
      input.ariaInvalid = String(Boolean(value.mistake));
      Object.assign(state, { text, chosen: value.columns });
    },
    showPlan(value, { settled, data }) {
      input.placeholder = settled ? `Auto: ${settled.text}` : value.text === "auto" ? "Auto" : field.unset;
      state.data = data;
      if (field.suggests === "column") list.refresh();
    },
  };
}

export function resetButton(kernel, field) {
  const label = `Reset ${field.title} to its default`;
  const onclick = () => kernel.send("type", { key: field.key, text: "" });
  return h("button.reset", { title: label, "aria-label": label, onclick }, "×");
}

export function fieldView(kernel, field, hooks) {
  const ids = { label: uniqueId(), control: uniqueId(), help: uniqueId() };
  const [help, mistake] = [h("div.help", { id: ids.help, "aria-live": "polite" }), h("div.mistake", { role: "alert" })];
  function explain(reason) {
    redraw(help, reason || field.help, (parts) => h("span", {}, h("b.help-title", {}, `${field.title}: `), prose(parts)));
    help.dataset.tone = reason ? "warning" : "";
  }
  const control = (field.options.length ? choiceControl : textControl)(kernel, field, ids, explain, hooks);
  const title = h("label.label", { id: ids.label, for: control.element.role !== "radiogroup" && ids.control, title: field.key }, field.title);
  const element = h("div.field", { "data-key": field.key }, title, control.element, resetButton(kernel, field), mistake, help);
  return {
    element,
    showPlan: control.showPlan,
    showValue(value) {
      element.toggleAttribute("data-changed", value.changed || Boolean(value.mistake));
      redraw(mistake, value.mistake ?? [], prose);
      control.showValue(value);
      explain(null);
    },
  };
}
