import { actionsView } from "./actions.js";
import { callout, h, redraw } from "./dom.js";
import { fitView } from "./fit.js";

function readiness(plan, mistyped) {
  if (mistyped) return ["error", "A setting is not valid"];
  if (plan.pending) return ["pending", "Reading the model and the data…"];
  if (plan.elsewhere) return ["ready", "Ready to export"];
  return plan.ready ? ["ready", "Ready to launch"] : ["error", "Cannot launch yet"];
}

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

export function planView(kernel) {
  const [heading, problems, details] = [h("div.readiness", { role: "status" }), h("div.stack"), h("div.plan-details")];
  const problem = ({ severity, message, fixes = [] }) => {
    const buttons = fixes.map(({ title, changes }) => h("button.button", { onclick: () => kernel.send("change", { changes }) }, title));
    return callout(severity, h("p", {}, message), buttons.length > 0 && h("div.fixes", {}, buttons));
  };
  const again = h("button.link", { onclick: () => kernel.send("check"), title: "Read the model and the files again" }, "Check again");
  const root = h("aside.plan", {}, h("div.spread", {}, heading, again), actionsView(kernel), checkingView(kernel), fitView(kernel), problems, details);
  kernel.watch(["plan", "form", "script", "fit"], (plan, form, script, fit) => {
    const mistakes = Object.values(form.values).flatMap(({ mistake }) => (mistake ? [{ severity: "error", message: mistake }] : []));
    const [state, text] = readiness(plan, mistakes.length > 0);
    root.dataset.state = state;
    again.hidden = Boolean(plan.pending);
    redraw(heading, text, String);
    const edited = script.edited && { severity: "warning", message: "You have edited the script, so this form no longer changes it." };
    const all = [edited, ...mistakes, form.leftovers, ...(plan.problems ?? [])].filter(Boolean);
    redraw(problems, all, () => all.map(problem));
    const settled = Object.values(plan.settled ?? {}).map(({ title, label }) => [title, label]);
    const facts = [...(plan.facts ?? []), ...(fit.facts ?? [])];
    redraw(details, [facts, settled], () => [
      facts.length > 0 && pairs(facts),
      settled.length > 0 && [h("h4", {}, "Chosen for you"), pairs(settled)],
    ]);
  });
  return root;
}
