// The Script tab.
import { callout, h, redraw, uniqueId } from "./dom.js";
import { lineCount, RUNTIME_MARKER, scriptEditor } from "./editor.js";
import { noticeView } from "./message.js";
import { loadLibrary } from "./server.js";

const inLines = (count) => `${count.toLocaleString("en")} line${count === 1 ? "" : "s"}`;

// The runtime is mostly out of sight, so an edit that doubles or removes it must not go unsaid.
function runtimeWarning({ markers, text }) {
  if (markers.length > 1) return `Lines ${markers.join(", ")} each begin with “${RUNTIME_MARKER}”, so the script may contain the runtime more than once. Launch and Export use all of it.`;
  const isMissing = /\bRuntime\b/.test(text) && !/^class Runtime\b|\bimport\b.*\bRuntime\b/m.test(text);
  return isMissing ? "The script uses the class Runtime, but no longer contains it. Press Ctrl+Z to bring it back." : "";
}

export function scriptView(kernel) {
  const host = h("div.editor");
  const fold = h("button.runtime-fold", { hidden: true, onclick: () => editor.fold(!editor.isFolded(), true) });
  const box = h("div.editor-box", {}, host, fold);
  const [banner, warning, empty, size] = [h("div.stack"), h("div.stack"), h("p.empty"), h("p.muted")];
  let [editor, wasEdited] = [null, false];
  // While an edit is waiting to be sent or to be echoed, whatever the kernel sends is older than the screen.
  let timer = null;
  let awaitedEdit = null;

  function describe() {
    const { text, runtime } = editor.scan();
    redraw(size, text && `${inLines(lineCount(text))}, which import nothing from the workbench. Edit them here: Tab indents, Ctrl+Z undoes and Ctrl+F finds.`, String);
    fold.hidden = !runtime;
    fold.ariaExpanded = String(!editor.isFolded());
    redraw(fold, runtime ? `${editor.isFolded() ? "Show" : "Hide"} the runtime (${inLines(runtime.lines)})` : "", String);
    redraw(warning, runtimeWarning(editor.scan()), (message) => message && callout("warning", h("p", {}, message)));
  }

  function sendEdit() {
    clearTimeout(timer);
    [timer, awaitedEdit] = [null, uniqueId()];
    kernel.send("edit", { text: editor.scan().text, edit_id: awaitedEdit });
  }

  function onUpdate(isEdit) {
    if (isEdit) {
      clearTimeout(timer);
      timer = setTimeout(sendEdit, 300);
    }
    if (editor) describe();
  }

  function showScript() {
    const script = kernel.get("script");
    if (script.edit_id === awaitedEdit) awaitedEdit = null;
    // With no script the editor is hidden, and keeps its text and its history.
    if (editor && timer === null && awaitedEdit === null && (script.text || script.edited)) {
      const shown = editor.scan().text;
      if (shown !== script.text) editor.setText(script.text, wasEdited || (script.edited && shown !== ""));
      wasEdited = script.edited;
    }
    editor?.lock(["lost", "offline"].includes(kernel.get("line")));
    if (editor) describe();
  }

  function showState() {
    const [script, plan] = [kernel.get("script"), kernel.get("plan")];
    const hasScript = Boolean(script.text || script.edited);
    box.hidden = !hasScript || !editor;
    empty.hidden = !box.hidden;
    size.hidden = box.hidden;
    box.toggleAttribute("data-stale", Boolean(plan.pending) && !script.edited);
    redraw(empty, hasScript ? "Loading the editor…" : plan.pending ? "Writing the script…" : "There is no script until the problems under Set up are fixed.", String);
    const message = script.behind
      ? "The form has changed since you edited this script. Your version is kept, without those changes."
      : "This is your edited script. Launch and Export use it, and the form no longer changes it.";
    redraw(banner, script.edited && message, (text) => text && callout("warning", h("p", {}, text), h("button.button", { onclick: () => kernel.send("discard_edits") }, "Discard my edits")));
  }

  // Their buttons vanish when clicked. With the focus on nothing, Ctrl+Z would be the browser's, which garbles the text.
  const messages = h("div.stack", { onclick: ({ target }) => target.matches("button") && editor?.focus() }, banner, noticeView(kernel, "script"));
  // The messages are below the editor, so that the first keystroke does not move the text.
  const root = h("div.script", {}, size, empty, box, warning, messages);
  // The library is loaded when the tab is first shown.
  const shown = new ResizeObserver(async () => {
    if (!root.clientWidth) return;
    shown.disconnect();
    // Blurring sends an edit before the click on Launch that caused it.
    editor = scriptEditor(await loadLibrary(kernel, "codemirror"), host, { onUpdate, onBlur: () => timer !== null && sendEdit() });
    showState();
    showScript();
  });
  shown.observe(root);
  kernel.onClose(() => (shown.disconnect(), editor?.destroy()));
  kernel.watch(["script", "line"], showScript);
  kernel.watch(["script", "plan"], showState);
  const edits = () => (timer !== null || awaitedEdit ? editor.scan().text : kernel.get("script").edited ? kernel.get("script").text : null);
  return { element: root, edits };
}
