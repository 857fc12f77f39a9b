// The controls that the sections of the Results tab share.
import { callout, h, pending, uniqueId } from "./dom.js";
import { prose } from "./message.js";

// `control` may also be a picker, which holds its box.
export function labelled(title, control, ...rest) {
  const box = control.querySelector("input") ?? control;
  box.id = uniqueId();
  return h("div.field", {}, h("label.label", { for: box.id }, title), h("div", {}, control, ...rest));
}

export function unlabelled(...children) {
  return h("div.field", {}, h("span"), h("div.buttons", {}, ...children));
}

export function textBox(attributes = {}) {
  return h("input.input", { type: "text", spellcheck: "false", autocomplete: "off", ...attributes });
}

export function checkBox(title, checked) {
  const input = h("input", { type: "checkbox", checked });
  return { input, element: h("label.check", {}, input, title) };
}

// What a section is doing, or why that failed.
export function workStatus({ doing, error }) {
  return [doing && pending(doing), error && callout("error", h("p", {}, prose(error)))];
}
