// The bar that stays in view: the verdict, Export and Launch. Both buttons act on the script in the Script tab.
import { h, redraw } from "./dom.js";
import { noticeView } from "./message.js";

const FORM_ACTIONS = ["type", "change", "start_from", "pick_file", "upload", "load_spec", "press", "check", "edit", "discard_edits"];

export const mistypedKeys = (form) => Object.keys(form.values).filter((key) => form.values[key].mistake);

// The state, the verdict and its detail.
function verdictOf(plan, form, script, fit, line, unanswered) {
  if (line === "lost" || line === "offline") return ["unknown", "Disconnected", ""];
  if (line && unanswered.some(({ action }) => FORM_ACTIONS.includes(action))) return ["waiting", "Waiting for the kernel…", "Your change is kept."];
  if (mistypedKeys(form).length) return ["error", "A setting is not valid", ""];
  if (script.edited) return ["edited", "Your edited script", "Its memory is not predicted."];
  if (plan.pending) return ["pending", "Reading the model and the data…", ""];
  const bar = fit.bars?.find(({ over }) => over) ?? fit.bars?.[0];
  const memory = bar ? `${fit.fits ? "It fits" : "It does not fit"}: ${bar.title} ${bar.summary}.` : "";
  if (plan.elsewhere?.length) return ["ready", "Ready to export", memory];
  return plan.ready ? ["ready", "Ready to launch", memory] : ["error", "Cannot launch yet", fit.fits === false ? memory : ""];
}

export function actionsView(kernel, onSeeProblems) {
  const launch = h("button.button.primary", { onclick: () => kernel.send("launch") });
  const path = h("input.input", { type: "text", value: "train.py", "aria-label": "File to export to", spellcheck: "false", title: "Give a name that ends in .json to export the DeepSpeed config instead" });
  const save = h("button.button", { onclick: () => kernel.send("export", { path: path.value }) }, "Export");
  path.addEventListener("keydown", ({ key }) => key === "Enter" && save.click());
  const [verdict, detail, why] = [h("span.readiness", { role: "status" }), h("span.muted"), h("button.link", { onclick: onSeeProblems })];
  const bar = h("div.launch-bar", {}, h("div.verdict", {}, verdict, detail, why), h("div.actions", {}, h("div.joined", {}, path, save), launch));
  kernel.watch(["plan", "form", "script", "fit", "line", "unanswered", "launching"], (...state) => {
    const [plan, form, script, , line, unanswered, launching] = state;
    const [tone, text, more] = verdictOf(...state);
    bar.dataset.state = tone;
    redraw(verdict, text, String);
    redraw(detail, more, String);
    const warnings = [form.leftovers, ...(plan.problems ?? [])].filter((it) => it?.severity === "warning").length;
    redraw(why, tone === "error" ? "See why" : tone === "ready" && warnings ? `${warnings} warning${warnings > 1 ? "s" : ""}` : "", String);
    why.hidden = !why.textContent;

    const [isSent, isCut] = [unanswered.some(({ action }) => action === "launch"), tone === "unknown"];
    // An entry that is on its way may be the one that makes the job possible.
    const isChanging = unanswered.some(({ action }) => FORM_ACTIONS.includes(action));
    const possible = (planned) => isChanging || (!mistypedKeys(form).length && (script.edited || plan.pending || planned));
    launch.disabled = isCut || isSent || launching || !possible(plan.ready);
    save.disabled = isCut || !possible(script.text); // A job that this machine cannot run may be meant for another.
    redraw(launch, isSent && line === "waiting" ? "Waiting to launch…" : launching ? "Launching…" : script.edited ? "Launch edited script" : "Launch", String);
  });
  return h("div", {}, bar, noticeView(kernel, "actions"));
}
