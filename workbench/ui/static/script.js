// The Script tab. The editor is a transparent text area on top of the lines that Pygments highlighted in the kernel.
import { actionsView } from "./actions.js";
import { callout, fill, h, redraw, uniqueId } from "./dom.js";
import { FoldedText, lineCount, markerLines, RUNTIME_MARKER } from "./folding.js";

const inLines = (count) => `${count.toLocaleString("en")} line${count === 1 ? "" : "s"}`;

function highlightedRows(visible, script, isCurrent) {
  // Until the kernel answers, lines that have not changed keep their colours.
  const known = new Map(isCurrent ? [] : script.text.split("\n").map((line, index) => [line, script.lines[index]]));
  return visible.split("\n").map((line, index) => {
    const row = h("div", {}, line);
    const html = isCurrent ? script.lines[index] : known.get(line);
    if (html) row.innerHTML = html; // Pygments has escaped it.
    return row;
  });
}

// An edit can affect the runtime while it is out of sight, and that must never go unsaid.
function runtimeWarnings({ markers, fate }, source, edit) {
  const warning = (text, ...buttons) => callout("warning", h("p", {}, text), ...buttons);
  const button = (title, change) => h("button.button", { onclick: () => edit(change) }, title);
  return [
    markers.length > 1 &&
      warning(`Lines ${markers.join(", ")} each begin with “${RUNTIME_MARKER}”, so the script may contain the runtime more than once. Launch and Export use all of it.`),
    fate === "kept" &&
      warning("You replaced all the visible text. The folded runtime is still part of the script.", button("Remove the runtime", () => source.removeRuntime())),
    fate === "replaced" &&
      warning("The script that you pasted has a different runtime, which replaced the folded one.", button("Restore the previous runtime", () => source.restoreRuntime())),
  ];
}

export function scriptView(kernel) {
  const lines = h("div.lines", { "aria-hidden": "true" });
  const area = h("textarea", { id: uniqueId(), spellcheck: "false", wrap: "off", autocapitalize: "off", "aria-label": "The training script" });
  const source = new FoldedText(area);
  const scroller = h("div.editor", {}, h("div.sheet", {}, lines, area));
  const fold = h("button.runtime-fold", { onclick: toggleFold, "aria-controls": area.id });
  const editor = h("div.editor-box", {}, scroller, fold);
  const [banner, warnings, empty, size] = [h("div.stack"), h("div.stack"), h("p.empty"), h("span.muted")];
  // While an edit is waiting to be sent or to be echoed, whatever the kernel sends is older than the screen.
  let timer = null;
  let awaitedEdit = null;

  function paint() {
    const [script, { text, folded, runtimeLines }] = [kernel.get("script"), source];
    fill(lines, highlightedRows(area.value, script, script.text === text));
    fill(size, text && `${inLines(lineCount(text))}. You can edit the script here. It imports nothing from the workbench.`);
    fold.hidden = !runtimeLines;
    fold.setAttribute("aria-expanded", !folded);
    redraw(fold, `${folded ? "Show" : "Hide"} the runtime (${inLines(runtimeLines)})`, String);
    const markers = markerLines(text);
    redraw(warnings, { markers: markers.length > 1 ? markers : [], fate: source.runtimeFate }, (state) => runtimeWarnings(state, source, editByButton));
  }

  function toggleFold() {
    const jobLines = area.value.split("\n").length;
    source.folded = !source.folded;
    paint();
    // The button is visible from anywhere in the script, so the lines that it has revealed may be far away.
    if (!source.folded) scroller.scrollTop = lines.children[jobLines].offsetTop - scroller.clientHeight / 3;
  }

  function sendEdit() {
    clearTimeout(timer);
    timer = null;
    awaitedEdit = uniqueId();
    kernel.send("edit", { text: source.text, edit_id: awaitedEdit });
  }

  function editByButton(change) {
    change();
    sendEdit();
    paint();
  }

  function discard() {
    clearTimeout(timer);
    timer = awaitedEdit = null;
    kernel.send("edit", { text: null });
  }

  area.addEventListener("input", () => {
    clearTimeout(timer);
    timer = setTimeout(sendEdit, 300);
    paint();
  });
  area.addEventListener("blur", () => timer !== null && sendEdit()); // Before the click on Launch that caused it.
  area.addEventListener("scroll", () => area.scrollTo(0, 0)); // The sheet grows and scrolls instead.

  kernel.watch(["script"], (script) => {
    if (script.text === undefined) return;
    if (script.edit_id === awaitedEdit) awaitedEdit = null;
    if (timer === null && awaitedEdit === null && source.text !== script.text) source.text = script.text;
    paint();
  });
  kernel.watch(["script", "plan"], (script, plan) => {
    editor.hidden = !script.text && !script.edited;
    empty.hidden = !editor.hidden;
    editor.toggleAttribute("data-stale", Boolean(plan.pending) && !script.edited);
    fill(empty, plan.pending ? "Writing the script…" : "There is no script until the problems under Set up are fixed.");
    const message = script.behind
      ? "The form has changed since you edited this script. Your version is kept, without those changes."
      : "This is your edited script. Launch and Export use it, and the form no longer changes it.";
    redraw(banner, script.edited && message, (text) =>
      text && callout("warning", h("p", {}, text), h("button.button", { onclick: discard }, "Discard my edits")),
    );
  });
  return h("div.script", {}, h("div.spread", {}, actionsView(kernel), size), banner, warnings, empty, editor);
}
