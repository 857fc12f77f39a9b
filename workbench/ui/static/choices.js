// The controls of a field that has a fixed set of values. Each is chosen, available, or marked as unavailable.
import { h, redraw } from "./dom.js";

const MOST_BUTTONS = 6;

function buttonsControl(kernel, field, ids, explain) {
  let obstacles = {};
  const remark = h("span.remark");
  const choices = field.options.map(({ text, label }) => {
    const input = h("input", {
      type: "radio",
      name: ids.control,
      value: text,
      "aria-label": label,
      // An input with the disabled attribute takes neither focus nor a click, so it could not explain why it is
      // disabled.
      onclick: (event) => obstacles[text]?.disabled && event.preventDefault(),
      onchange: () => kernel.send("type", { key: field.key, text }),
      onfocus: () => explain(obstacles[text]?.disabled && obstacles[text].reason),
      onblur: () => explain(null),
    });
    const mark = h("small", {}, "unavailable");
    return { text, input, mark, element: h("label.choice", {}, input, h("span", {}, label, mark)) };
  });
  const group = { role: "radiogroup", "aria-labelledby": ids.label, "aria-describedby": ids.help };
  return {
    element: h("div.choices", group, choices.map(({ element }) => element), remark),
    showValue(value) {
      obstacles = value.obstacles;
      for (const { text, input, mark } of choices) {
        input.checked = text === value.text;
        input.ariaDisabled = String(Boolean(obstacles[text]?.disabled));
        mark.hidden = !obstacles[text]?.disabled;
      }
    },
    showPlan(value, { settled }) {
      const clashes = value.text in value.obstacles && !value.obstacles[value.text].disabled;
      remark.dataset.tone = clashes ? "error" : "";
      redraw(remark, clashes ? "Conflicts with another setting" : value.text === "auto" && settled ? `Auto chose ${settled.label}` : "", String);
    },
  };
}

function menuControl(kernel, field, ids) {
  const options = field.options.map(({ text }) => h("option", { value: text }));
  const select = h("select.input", { id: ids.control, "aria-describedby": ids.help, onchange: () => kernel.send("type", { key: field.key, text: select.value }) }, options);
  return {
    element: select,
    showValue: (value) => (select.value = value.text),
    showPlan(value, { settled, unusedOptions }) {
      field.options.forEach(({ text, label }, index) => {
        const isUnavailable = Boolean(value.obstacles[text]?.disabled);
        Object.assign(options[index], { disabled: isUnavailable, hidden: unusedOptions.includes(text) && text !== value.text });
        redraw(options[index], text === "auto" && value.text === "auto" && settled ? `Auto: ${settled.label}` : label + (isUnavailable ? " (unavailable)" : ""), String);
      });
    },
  };
}

export function choiceControl(kernel, field, ...rest) {
  return (field.options.length > MOST_BUTTONS ? menuControl : buttonsControl)(kernel, field, ...rest);
}
