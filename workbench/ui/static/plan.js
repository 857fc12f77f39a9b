// The column beside the form: what is wrong, whether it fits, and what was chosen.
import { mistypedKeys } from "./actions.js";
import { callout, h, redraw } from "./dom.js";
import { fitView } from "./fit.js";
import { prose } from "./message.js";

const NOTES_IN_SIGHT = 3;

function pairs(entries) {
  return h("div.facts", {}, entries.map(([name, value]) => [h("span.muted", {}, name), h("span", {}, value)]));
}

function checkingView(kernel) {
  const [bar, text] = [h("progress", { "aria-label": "Rows checked" }), h("span.muted")];
  const root = h("div.checking", {}, bar, text);
  kernel.watch(["checking"], ({ read = 0, of = 0 }) => {
    root.hidden = !of;
    Object.assign(bar, { max: of || 1, value: read });
    text.textContent = `Checking every row: ${read.toLocaleString("en")} of ${of.toLocaleString("en")}. More warnings may follow.`;
  });
  return root;
}

function tallyOf(problems) {
  const counts = Object.entries({ error: "problem", warning: "warning", note: "note" }).map(([severity, noun]) => [problems.filter((it) => it.severity === severity).length, noun]);
  return counts.flatMap(([count, noun]) => (count ? [`${count} more ${noun}${count > 1 ? "s" : ""}`] : [])).join(", ");
}

// One blocking problem leads, and the rest fold under it. With none, every warning is in sight, and a few notes.
function problemsView(kernel) {
  const [leading, title, rest] = [h("div.stack"), h("summary"), h("div.stack")];
  const fold = h("details.fold.more-problems", {}, title, rest);
  const root = h("div.stack.problems", {}, leading, fold);
  const problem = ({ severity, parts, fixes = [] }) => {
    const buttons = fixes.map(({ title, changes, preset }) => h("button.button", { onclick: () => (preset ? kernel.send("start_from", { name: preset }) : kernel.send("change", { changes })) }, title));
    return callout(severity, h("p", {}, prose(parts)), buttons.length > 0 && h("div.fixes", {}, buttons));
  };
  kernel.watch(["plan", "form"], (plan, form) => {
    const mistakes = mistypedKeys(form).map((key) => ({ severity: "error", parts: form.values[key].mistake }));
    const [errors, others] = [true, false].map((blocks) => (plan.problems ?? []).filter(({ severity }) => (severity === "error") === blocks));
    if (errors.length && form.laptop_size) errors[0] = { ...errors[0], fixes: [{ title: "Use the laptop size", preset: form.laptop_size }, ...errors[0].fixes] };
    const elsewhere = plan.elsewhere?.length && { severity: "note", parts: plan.elsewhere };
    const all = [...mistakes, ...errors, form.leftovers, elsewhere, ...others].filter(Boolean);
    const inSight = all[0]?.severity === "error" ? 1 : Math.max(all.findLastIndex(({ severity }) => severity === "warning") + 1, NOTES_IN_SIGHT);
    redraw(leading, all.slice(0, inSight), (shown) => shown.map(problem));
    redraw(rest, all.slice(inSight), (shown) => shown.map(problem));
    redraw(title, tallyOf(all.slice(inSight)), String);
    fold.hidden = all.length <= inSight;
    root.hidden = !all.length;
    root.toggleAttribute("data-stale", Boolean(plan.pending) && !mistakes.length);
  });
  return root;
}

export function planView(kernel) {
  const details = h("div.plan-details");
  const again = h("button.link", { onclick: () => kernel.send("check"), title: "Read the model and the files again" }, "Check again");
  const ofTheForm = h("div.plan-body", {}, problemsView(kernel), checkingView(kernel), fitView(kernel), details, again);
  const show = h("button.link", { onclick: () => ((isAskedFor = !isAskedFor), draw()) });
  const edited = callout("warning", h("p", {}, "You have edited the script, so the form no longer changes it. The planner knows only the form's job, so it has no figures for your script."), show);
  const root = h("aside.plan", {}, edited, ofTheForm);
  let isAskedFor = false;
  function draw() {
    const [plan, form, script, fit] = ["plan", "form", "script", "fit"].map(kernel.get);
    isAskedFor &&= script.edited;
    edited.hidden = !script.edited;
    ofTheForm.hidden = script.edited && !isAskedFor;
    redraw(show, `${isAskedFor ? "Hide" : "Show"} the plan of the form's job, without your edits`, String);
    again.hidden = Boolean(plan.pending);
    const settled = Object.values(plan.settled ?? {}).map(({ title, label }) => [title, label]);
    const facts = [...(plan.facts ?? []), ...(fit.facts ?? [])];
    details.toggleAttribute("data-stale", Boolean(plan.pending) || mistypedKeys(form).length > 0);
    redraw(details, [facts, settled], () => [
      facts.length > 0 && pairs(facts),
      settled.length > 0 && [h("h4", {}, "Chosen for you"), pairs(settled)],
    ]);
  }
  kernel.watch(["plan", "form", "script", "fit"], draw);
  return root;
}
