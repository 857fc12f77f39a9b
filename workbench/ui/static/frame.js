import { callout, h, redraw } from "./dom.js";

// The outer box of either widget. Keys typed in it are not the notebook's shortcuts.
export function frame(...children) {
  const root = h("div.root", { "data-lm-suppress-shortcuts": "true" }, ...children);
  // Lab cancels every line break inside a cell, so Enter would neither confirm an entry nor start a line of the script.
  root.addEventListener("beforeinput", (event) => event.inputType === "insertLineBreak" && event.stopPropagation(), true);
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
