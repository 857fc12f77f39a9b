// Keeps what a widget needs to be made again in a new kernel. extensions/src/reviving.ts reads it.

const STORAGE_PREFIX = "training-workbench:widget:";
const WIDGETS_KEPT = 12;
// What the user entered while the kernel was busy is entered again. A launch is never repeated.
const ENTRIES = ["type", "change", "start_from", "pick_file", "edit"];

function forgetOldWidgets() {
  const stored = Object.keys(localStorage).filter((key) => key.startsWith(STORAGE_PREFIX)).map((key) => [key, JSON.parse(localStorage[key])]);
  stored.sort(([, a], [, b]) => b.time - a.time);
  // Monitors are small and many, and must not push out a form with its edits.
  for (const isForm of [true, false]) {
    const alike = stored.filter(([, { memento }]) => "settings" in memento === isForm);
    for (const [key] of alike.slice(WIDGETS_KEPT)) localStorage.removeItem(key);
  }
}

function withStorage(work) {
  try {
    work();
  } catch (error) {
    console.warn(error); // The storage may be full or forbidden. The widget then only says that it is disconnected.
  }
}

export function keepMemento(kernel) {
  let kept = "";
  kernel.watch(["memento", "script", "tab", "unanswered"], (memento, script, tab, unanswered) => {
    const entries = unanswered.filter(({ action }, at) => ENTRIES.includes(action) && (action !== "edit" || at === unanswered.findLastIndex((it) => it.action === "edit")));
    const state = { memento, edits: script?.edited ? script.text : null, tab, unanswered: entries };
    const text = JSON.stringify(state);
    if (!memento?.run && !memento?.settings) return;
    if (kernel.get("line") === "lost" || text === kept) return;
    kept = text;
    withStorage(() => localStorage.setItem(STORAGE_PREFIX + kernel.get("comm_id"), JSON.stringify({ ...state, time: Date.now() })));
  });
  withStorage(forgetOldWidgets);
}
