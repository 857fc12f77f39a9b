import { h, redraw } from "./dom.js";

// Launch and Export, which act on the script in the Script tab, including its folded runtime.
export function actionsView(kernel) {
  const launch = h("button.button.primary", { onclick: () => kernel.send("launch") });
  const path = h("input.input", { type: "text", value: "train.py", "aria-label": "File to export to", spellcheck: "false", title: "Give a name that ends in .json to export the DeepSpeed config instead" });
  const save = h("button.button", { onclick: () => kernel.send("export", { path: path.value }) }, "Export");
  kernel.watch(["plan", "form", "script", "launching"], (plan, form, script, launching) => {
    const mistyped = Object.values(form.values).some((value) => value.mistake);
    const possible = (planned) => script.edited || (!mistyped && (plan.pending || planned));
    launch.disabled = launching || !possible(plan.ready);
    launch.title = plan.elsewhere ?? "";
    save.disabled = !possible(script.text); // A job that this machine cannot run may be meant for another.
    redraw(launch, launching ? "Launching…" : script.edited ? "Launch edited script" : "Launch", String);
  });
  return h("div.actions", {}, launch, h("div.joined", {}, path, save));
}
