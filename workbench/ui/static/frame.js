import { callout, h, redraw } from "./dom.js";

// The outer box of both widgets. Keys that are typed in it do not trigger the notebook's shortcuts.
export function frame(...children) {
  const root = h("div.root", { "data-lm-suppress-shortcuts": "true" }, ...children);
  // JupyterLab cancels line breaks, undo and redo inside a cell, so Enter and Ctrl+Z would do nothing in our inputs.
  const cancelled = ["insertLineBreak", "historyUndo", "historyRedo"];
  root.addEventListener("beforeinput", (event) => cancelled.includes(event.inputType) && event.stopPropagation(), true);
  return root;
}

export function noticeView(kernel) {
  const root = h("div.notice");
  const dismiss = () => h("button.link", { onclick: () => kernel.send("dismiss") }, "Dismiss");
  kernel.watch(["notice"], (notice) =>
    redraw(root, notice, ({ severity, message }) => message && callout(severity, h("p", {}, message), dismiss())),
  );
  return root;
}
