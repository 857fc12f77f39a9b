// The editor is a transparent text area over the lines that Pygments highlighted in the kernel.
import { actionsView } from "./actions.js";
import { callout, fill, h, redraw } from "./dom.js";

export function scriptView(kernel) {
  const lines = h("div.lines", { "aria-hidden": "true" });
  const area = h("textarea", { spellcheck: "false", wrap: "off", autocapitalize: "off", "aria-label": "The training script" });
  const editor = h("div.editor", {}, h("div.sheet", {}, lines, area));
  const [banner, empty, size] = [h("div.stack"), h("p.empty"), h("span.muted")];
  let unconfirmed = false; // The kernel has yet to echo the latest typing, so what it sends is older than the screen.
  let timer = null;

  function paint() {
    const script = kernel.get("script");
    const current = script.text === area.value;
    // Until the kernel answers, lines that have not changed keep their colours.
    const known = new Map(current ? [] : script.text.split("\n").map((line, index) => [line, script.lines[index]]));
    const rows = area.value.split("\n").map((line, index) => {
      const row = h("div", {}, line);
      const html = current ? script.lines[index] : known.get(line);
      if (html) row.innerHTML = html; // Pygments has escaped it.
      return row;
    });
    fill(lines, rows);
    fill(size, area.value && `${rows.length - 1} lines. Type in it to change it; it needs nothing from the workbench.`);
  }

  function sendEdit() {
    if (timer === null) return;
    clearTimeout(timer);
    timer = null;
    kernel.send("edit", { text: area.value });
  }

  function discard() {
    unconfirmed = false;
    kernel.send("edit", { text: null });
  }

  area.addEventListener("input", () => {
    unconfirmed = true;
    clearTimeout(timer);
    timer = setTimeout(sendEdit, 300);
    paint();
  });
  area.addEventListener("blur", sendEdit); // Before the click on Launch that caused it.
  area.addEventListener("scroll", () => area.scrollTo(0, 0)); // The sheet grows and scrolls in its place.

  kernel.watch(["script"], (script) => {
    if (script.text === undefined) return;
    unconfirmed &&= script.text !== area.value;
    if (!unconfirmed && area.value !== script.text) area.value = script.text;
    paint();
  });
  kernel.watch(["script", "plan"], (script, plan) => {
    editor.hidden = !script.text && !script.edited;
    empty.hidden = !editor.hidden;
    editor.toggleAttribute("data-stale", Boolean(plan.pending) && !script.edited);
    fill(empty, plan.pending ? "Writing the script…" : "There is no script until the problems under Set up are mended.");
    const message = script.behind
      ? "The form has changed since you edited this script. Your version is kept, without those changes."
      : "This is your edited script. Launch and Export use it, and the form no longer changes it.";
    redraw(banner, script.edited && message, (text) =>
      text && callout("warning", h("p", {}, text), h("button.button", { onclick: discard }, "Discard my edits")),
    );
  });
  return h("div.script", {}, h("div.spread", {}, actionsView(kernel), size), banner, empty, editor);
}
