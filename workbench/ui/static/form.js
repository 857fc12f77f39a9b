import { h, redraw, uniqueId } from "./dom.js";
import { fieldView, resetButton } from "./field.js";
import { settingsFileView } from "./settings-file.js";

function startFrom(kernel) {
  const id = uniqueId();
  const select = h(
    "select.input",
    { id, onchange: () => kernel.send("start_from", { name: select.value }) },
    h("option", { value: "", hidden: true }, "Your own settings"),
    kernel.get("layout").starts.map((name) => h("option", { value: name }, name)),
  );
  kernel.watch(["form"], (form) => (select.value = form.start));
  return h("div.field", {}, h("label.label", { for: id }, "Start from"), select);
}

export function formView(kernel) {
  const { sections } = kernel.get("layout");
  const views = new Map();
  for (const field of sections.flatMap(({ fields }) => fields)) views.set(field.key, fieldView(kernel, field));
  const rows = (fields) => fields.map(({ key }) => views.get(key).element);
  const section = ({ title, fields }) => h("section.section", {}, h("h4", {}, title), rows(fields));
  const folded = sections.filter(({ more }) => more).map((group) => ({ ...group, contents: h("span.muted") }));
  const group = ({ title, fields, contents }) => h("details.group", { "data-group": title }, h("summary", {}, title, contents), rows(fields));
  const chips = h("div.chips");
  function reveal(key) {
    const { element } = views.get(key);
    element.closest(".wb-group").open = element.closest(".wb-fold").open = true;
    element.querySelector("input[type=text], input:checked")?.focus();
  }
  function chip(field, { text }) {
    const value = h("b", {}, text, /^\d/.test(text) && field.unit && ` ${field.unit}`);
    return h("span.chip", {}, h("button.link", { onclick: () => reveal(field.key) }, field.title), value, resetButton(kernel, field));
  }
  const root = h(
    "div.form",
    {},
    startFrom(kernel),
    sections.filter(({ more }) => !more).map(section),
    h("details.fold", {}, h("summary", {}, "More settings"), folded.map(group)),
    chips,
    settingsFileView(kernel),
  );
  kernel.watch(["form", "plan"], ({ values, unused: ofChosenTask }, plan) => {
    const unused = (values.task.text === "auto" && plan.unused) || ofChosenTask;
    for (const [key, view] of views) {
      view.showPlan(values[key], plan.settled?.[key], plan.data?.columns ?? []);
      // A setting that was changed stays in sight, so that it can be reset.
      view.element.hidden = unused.keys.includes(key) && !values[key].changed && !values[key].mistake;
    }
    views.get("metric").hideOptions(unused.metrics, values.metric);
    for (const { fields, contents } of folded) {
      redraw(contents, fields.filter(({ key }) => !views.get(key).element.hidden).map(({ title }) => title).join(", "), String);
    }
  });
  kernel.watch(["form"], ({ values }) => {
    for (const [key, view] of views) view.showValue(values[key]);
    // A changed setting is shown even while its group is collapsed, so that it surprises nobody.
    const changed = folded.flatMap(({ fields }) => fields).filter(({ key }) => values[key].changed || values[key].mistake);
    redraw(chips, changed.map(({ key }) => [key, values[key].text]), () => changed.map((field) => chip(field, values[field.key])));
  });
  return root;
}
