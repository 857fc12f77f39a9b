import { firstRowsView } from "./data.js";
import { h, redraw, uniqueId } from "./dom.js";
import { fileDropping } from "./dropping.js";
import { fieldView, resetButton } from "./field.js";
import { noticeView } from "./message.js";
import { settingsFileView } from "./settings-file.js";

// An entry that the kernel has not seen yet stays on the screen, whatever older state arrives meanwhile.
const isOnItsWay = (kernel, key) => kernel.get("unanswered").some((message) => message.action === "type" && message.key === key);

function startFrom(kernel) {
  const id = uniqueId();
  const select = h(
    "select.input",
    { id, onchange: () => kernel.send("start_from", { name: select.value }) },
    h("option", { value: "", hidden: true }, "Your own settings"),
    kernel.get("layout").starts.map((name) => h("option", { value: name }, name)),
  );
  kernel.watch(["form"], (form) => (select.value = form.start));
  return h("div", {}, h("div.field", {}, h("label.label", { for: id }, "Start from"), select), noticeView(kernel, "start"));
}

// Help can move the fields below it, so it waits for the end of the click that gave a field the focus.
function followFieldInHand(root) {
  let isPressed = false;
  function mark() {
    const field = document.activeElement?.closest(".wb-field");
    if (isPressed || !root.contains(field)) return;
    for (const other of root.querySelectorAll("[data-in-hand]")) delete other.dataset.inHand;
    field.dataset.inHand = "";
  }
  root.addEventListener("pointerdown", () => {
    isPressed = true;
    const release = () => setTimeout(() => ((isPressed = false), mark()));
    for (const kind of ["pointerup", "pointercancel"]) addEventListener(kind, release, { once: true });
    root.addEventListener("change", release, { once: true }); // An open menu swallows the pointer's release.
  });
  root.addEventListener("focusin", mark);
}

export function formView(kernel) {
  const sections = kernel.get("layout").sections.map((section) => ({ ...section, fields: section.rows.flat() }));
  const root = h("div.form");
  const dropping = fileDropping(kernel, root);
  const views = new Map(sections.flatMap(({ fields }) => fields).map((field) => [field.key, fieldView(kernel, field, { onUpload: dropping.choose })]));
  const below = { model: noticeView(kernel, "model"), train: [dropping.elements, noticeView(kernel, "train"), firstRowsView(kernel)] };
  const row = (fields) => [h("div.row", {}, fields.map(({ key }) => views.get(key).element)), below[fields[0].key]];
  const section = ({ title, rows }) => h("section.section", {}, h("h4", {}, title), rows.map(row));
  const folded = sections.filter(({ more }) => more).map((group) => ({ ...group, contents: h("span.muted") }));
  const group = ({ title, rows, contents }) => h("details.group", { "data-group": title }, h("summary", {}, title, contents), rows.map(row));
  const chips = h("div.chips");
  function reveal(key) {
    const { element } = views.get(key);
    element.hidden = false;
    for (const fold of [".wb-group", ".wb-fold"]) element.closest(fold)?.toggleAttribute("open", true);
    element.querySelector("input[type=text], input:checked, select")?.focus({ preventScroll: true });
    element.scrollIntoView({ block: "nearest" });
  }
  function chip(field, { text, mistake }) {
    const shown = field.options.find((option) => option.text === text)?.label ?? text;
    const value = h("b", {}, shown, /^\d/.test(text) && field.unit && ` ${field.unit}`);
    return h("span.chip", { "data-mistake": Boolean(mistake) }, h("button.link", { onclick: () => reveal(field.key) }, field.title), value, resetButton(kernel, field));
  }
  root.append(
    startFrom(kernel),
    ...sections.filter(({ more }) => !more).map(section),
    h("details.fold", {}, h("summary", {}, "More settings"), folded.map(group)),
    chips,
    settingsFileView(kernel),
  );
  followFieldInHand(root);
  let drawn = new Map();
  kernel.watch(["form", "unanswered"], ({ values }) => {
    const due = [...views.keys()].filter((key) => values[key] !== drawn.get(key) && !isOnItsWay(kernel, key));
    for (const key of due) views.get(key).showValue(values[key]);
    drawn = new Map([...drawn, ...due.map((key) => [key, values[key]])]);
    // A changed setting is shown even while its group is collapsed, so that it surprises nobody.
    const changed = folded.flatMap(({ fields }) => fields).filter(({ key }) => values[key].changed || values[key].mistake);
    redraw(chips, changed.map(({ key }) => [key, values[key].text, values[key].mistake]), () => changed.map((field) => chip(field, values[field.key])));
  });
  kernel.watch(["form", "plan"], ({ values, unused: ofChosenTask }, plan) => {
    const unused = (values.task.text === "auto" && plan.unused) || ofChosenTask;
    for (const [key, view] of views) {
      view.showPlan(values[key], { settled: plan.settled?.[key], data: plan.data, unusedOptions: key === "metric" ? unused.metrics : [] });
      // A setting that was changed stays in sight, so that it can be reset.
      view.element.hidden = unused.keys.includes(key) && !values[key].changed && !values[key].mistake;
    }
    for (const { fields, contents } of folded) {
      redraw(contents, fields.filter(({ key }) => !views.get(key).element.hidden).map(({ title }) => title).join(", "), String);
    }
  });
  return { element: root, reveal };
}
