import { actionsView } from "./actions.js";
import { callout, h, redraw } from "./dom.js";

function verdict(plan, mistyped) {
  if (mistyped) return ["error", "A setting needs mending"];
  if (plan.pending) return ["pending", "Reading the model and the data…"];
  return plan.ready ? ["ready", "Ready to launch"] : ["error", "Cannot launch yet"];
}

function pairs(entries) {
  return h("div.facts", {}, entries.map(([name, value]) => [h("span.muted", {}, name), h("span", {}, value)]));
}

export function planView(kernel) {
  const [heading, problems, details] = [h("div.verdict", { role: "status" }), h("div.stack"), h("div.plan-details")];
  const problem = ({ severity, message, fix, button }) => {
    const onclick = () => kernel.send("change", { changes: fix });
    return callout(severity, h("p", {}, message), Object.keys(fix ?? {}).length > 0 && h("button.button", { onclick }, button));
  };
  const again = h("button.link", { onclick: () => kernel.send("check"), title: "Read the model and the files anew" }, "Check again");
  const root = h("aside.plan", {}, h("div.spread", {}, heading, again), actionsView(kernel), problems, details);
  kernel.watch(["plan", "form", "script"], (plan, form, script) => {
    const mistakes = Object.values(form.values).flatMap(({ mistake }) => (mistake ? [{ severity: "error", message: mistake }] : []));
    const [state, text] = verdict(plan, mistakes.length > 0);
    root.dataset.state = state;
    again.hidden = Boolean(plan.pending);
    redraw(heading, text, String);
    const edited = script.edited && { severity: "warning", message: "You have edited the script, so this form no longer changes it." };
    const all = [edited, ...mistakes, form.leftovers, ...(plan.problems ?? [])].filter(Boolean);
    redraw(problems, all, () => all.map(problem));
    const settled = Object.values(plan.settled ?? {}).map(({ title, label }) => [title, label]);
    redraw(details, [plan.facts, settled], () => [
      plan.facts?.length > 0 && pairs(plan.facts),
      settled.length > 0 && [h("h4", {}, "Chosen for you"), pairs(settled)],
    ]);
  });
  return root;
}
