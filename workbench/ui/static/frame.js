import { callout, h, redraw } from "./dom.js";

const LINE_TEXTS = { waiting: "Waiting for the kernel, which is busy", offline: "Disconnected from the server", lost: "Disconnected" };

// Says why nothing happens. A waiting action is carried out as soon as the kernel is free.
export function lineBadge(kernel) {
  const badge = h("span.line", { role: "status" });
  kernel.watch(["line"], (line) => redraw(badge, LINE_TEXTS[line] ?? "", String));
  return badge;
}

// The outer box of both widgets. Keys that are typed in it do not trigger the notebook's shortcuts.
// `rescue` gives what the user can still take from a widget whose kernel is gone.
export function frame(kernel, header, children, rescue = () => null) {
  const [banner, body] = [h("div.notice"), h("fieldset.body", {}, children)];
  const root = h("div.root", { "data-lm-suppress-shortcuts": "true" }, header, banner, body);
  // The notebook's shortcuts match the focused element itself, and so never get as far as the root's attribute.
  root.addEventListener("focusin", ({ target }) => target.setAttribute("data-lm-suppress-shortcuts", "true"));
  // JupyterLab cancels line breaks, undo and redo inside a cell, so Enter and Ctrl+Z would do nothing in our inputs.
  const cancelled = ["insertLineBreak", "historyUndo", "historyRedo"];
  root.addEventListener("beforeinput", (event) => cancelled.includes(event.inputType) && event.stopPropagation(), true);
  const isRevived = "workbenchRevives" in document.body.dataset; // The extension says so.
  const remedy = isRevived ? "This comes back by itself once the notebook has a kernel again. If it does not, run the cell again." : "Run the cell again to reconnect.";
  const explanations = {
    offline: () => h("p", {}, "The Jupyter server does not answer, so what you see here may be out of date. Runs go on without it."),
    lost: () => [h("p", {}, `The kernel has stopped or restarted, so what you see here may be out of date. Runs go on without it. ${remedy}`), rescue()],
  };
  kernel.watch(["line"], (line) => {
    root.dataset.line = line;
    body.disabled = line in explanations;
    redraw(banner, body.disabled && line, () => body.disabled && callout("warning", explanations[line]()));
  });
  return root;
}
