// One row of the form. A control shows its value and what the plan says separately, so that a plan that arrives while
// an entry is on its way to the kernel cannot restore the old value.
import { h, redraw, uniqueId } from "./dom.js";
import { pathSuggestions, suggestions } from "./suggest.js";

function choiceControl(kernel, field, ids, explain) {
  let obstacles = {};
  const choices = field.options.map(({ text, label }) => {
    const input = h("input", {
      type: "radio",
      name: ids.control,
      value: text,
      // An input with the disabled attribute takes neither focus nor a click, so it could not explain why it is
      // disabled.
      onclick: (event) => obstacles[text]?.disabled && event.preventDefault(),
      onchange: () => kernel.send("type", { key: field.key, text }),
      onfocus: () => explain(obstacles[text]?.disabled && obstacles[text].reason),
      onblur: () => explain(null),
    });
    return { text, input, element: h("label.choice", {}, input, h("span", {}, label)) };
  });
  const group = { role: "radiogroup", "aria-labelledby": ids.label, "aria-describedby": ids.help };
  return {
    element: h("div.choices", group, choices.map(({ element }) => element)),
    showValue(value) {
      obstacles = value.obstacles;
      for (const { text, input, element } of choices) {
        input.checked = text === value.text;
        input.setAttribute("aria-disabled", Boolean(obstacles[text]?.disabled));
        element.toggleAttribute("data-clashes", text in obstacles);
      }
    },
    hideOptions(texts, value) {
      for (const { text, element } of choices) element.hidden = texts.includes(text) && text !== value.text;
    },
    showPlan(value, settled) {
      for (const { text, element } of choices) {
        const isSettled = value.text === "auto" && text === settled?.text;
        element.title = obstacles[text]?.reason ?? (isSettled ? "This is what Auto chose" : "");
        element.toggleAttribute("data-settled", isSettled);
      }
    },
  };
}

function textControl(kernel, field, ids) {
  let typing = false;
  const input = h("input.input", {
    id: ids.control,
    type: "text",
    spellcheck: "false",
    autocomplete: "off",
    "aria-describedby": ids.help,
    oninput: () => (typing = true),
    onblur: () => (typing = false),
    onchange() {
      typing = false;
      kernel.send("type", { key: field.key, text: input.value });
    },
  });
  const columnList = ["text", "target", "rejected", "label_columns"].includes(field.key) ? suggestions(input) : null;
  const knownList = field.known.length > 0 && suggestions(input);
  if (knownList) knownList.offer(field.known);
  return {
    element: h("div", {}, input, field.path && pathSuggestions(kernel, input), columnList?.list, knownList.list),
    showValue(value) {
      if (!typing) input.value = value.text === "auto" && !value.changed ? "" : value.text;
      input.setAttribute("aria-invalid", Boolean(value.mistake));
    },
    showPlan(value, settled, columns) {
      input.placeholder = settled ? `auto: ${settled.text}` : value.text === "auto" ? "auto" : field.unset;
      columnList?.offer(columns);
    },
  };
}

export function resetButton(kernel, field) {
  const label = `Reset ${field.title} to its default`;
  const onclick = () => kernel.send("type", { key: field.key, text: "" });
  return h("button.reset", { title: label, "aria-label": label, onclick }, "×");
}

export function fieldView(kernel, field) {
  const ids = { label: uniqueId(), control: uniqueId(), help: uniqueId() };
  const help = h("div.help", { id: ids.help, "aria-live": "polite" });
  let mistake = null;
  const explain = (reason) => {
    redraw(help, mistake || reason || field.help, String);
    help.dataset.tone = mistake ? "error" : reason ? "warning" : "";
  };
  const control = (field.options.length ? choiceControl : textControl)(kernel, field, ids, explain);
  const reset = resetButton(kernel, field);
  const title = h("label.label", { id: ids.label, for: !field.options.length && ids.control, title: field.key }, field.title);
  const element = h("div.field", { "data-key": field.key }, title, control.element, reset, help);
  return {
    element,
    showPlan: control.showPlan,
    hideOptions: control.hideOptions,
    showValue(value) {
      mistake = value.mistake;
      element.toggleAttribute("data-changed", value.changed || Boolean(mistake));
      control.showValue(value);
      explain(null);
    },
  };
}
