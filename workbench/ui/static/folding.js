// Folding the runtime away in the script's text area.
//
// The script is always exactly the text area's value followed by `hidden`. An edit changes only the text area, so it
// cannot damage the runtime, and the browser keeps its own caret and undo history.

export const RUNTIME_MARKER = "# === Runtime";

// The numbers, from 1, of the lines that begin with the marker.
export function markerLines(text) {
  return text.split("\n").flatMap((line, index) => (line.startsWith(RUNTIME_MARKER) ? [index + 1] : []));
}

export function lineCount(text) {
  return text.split("\n").length - Number(text === "" || text.endsWith("\n"));
}

// The job and the runtime. The runtime begins with the line break before the marker, so the marker stays at the start
// of a line whatever is typed at the job's end. It is empty unless exactly one line below the first has the marker.
function splitScript(text) {
  const at = markerLines(text).length === 1 ? text.indexOf(`\n${RUNTIME_MARKER}`) : -1;
  return at < 0 ? [text, ""] : [text.slice(0, at), text.slice(at)];
}

function isWholeScript(text) {
  const [job, runtime] = splitScript(text);
  return job.trim() !== "" && lineCount(runtime.trim()) > 1;
}

export class FoldedText {
  #area;
  #hidden = "";
  #wantsFolded = true;
  #before = { value: "", replacesAll: false }; // The text area just before the edit in progress.
  #pasted = null; // The latest whole script that was pasted over the folded text, and the runtime that it replaced.
  // What became of the runtime when all the visible text was last replaced: "kept", "replaced", or null.
  runtimeFate = null;

  constructor(area) {
    this.#area = area;
    area.addEventListener("beforeinput", () => {
      const { value, selectionStart, selectionEnd } = area;
      this.#before = { value, replacesAll: (value.slice(0, selectionStart) + value.slice(selectionEnd)).trim() === "" };
    });
    area.addEventListener("input", (event) => this.#afterEdit(event.inputType ?? ""));
  }

  get text() {
    return this.#area.value + this.#hidden;
  }

  set text(text) {
    const area = this.#area;
    const [visible, hidden] = this.#wantsFolded ? splitScript(text) : [text, ""];
    const selection = [area.selectionStart, area.selectionEnd];
    [area.value, this.#hidden, this.#pasted, this.runtimeFate] = [visible, hidden, null, null];
    // Chromium keeps the old value's undo history, and undoing would paste pieces of it into the new value.
    // Taking the element out of the page clears that history.
    const hadFocus = document.activeElement === area;
    area.parentNode.insertBefore(area, area.nextSibling);
    if (hadFocus) area.focus({ preventScroll: true });
    area.setSelectionRange(...selection);
  }

  get folded() {
    return this.#hidden !== "";
  }

  set folded(folded) {
    this.#wantsFolded = folded;
    this.text = this.text;
  }

  // Zero if there is no runtime to fold.
  get runtimeLines() {
    return lineCount((this.#hidden || splitScript(this.text)[1]).slice(1));
  }

  removeRuntime() {
    this.text = this.#area.value;
  }

  restoreRuntime() {
    this.text = splitScript(this.text)[0] + this.#pasted.replaced;
  }

  #afterEdit(inputType) {
    const [{ value }, before, pasted] = [this.#area, this.#before, this.#pasted];
    this.#before = { value, replacesAll: false };
    if (!this.folded) {
      // Undoing the paste brings back a job without its runtime, so the runtime must come back too.
      if (inputType === "historyUndo" && before.value === pasted?.script && value === pasted.over) {
        [this.#hidden, this.runtimeFate] = [pasted.replaced, null];
      }
    } else if (isWholeScript(value) && (before.replacesAll || value === pasted?.script)) {
      this.#pasted = { script: value, over: before.value, replaced: this.#hidden };
      this.runtimeFate = value.endsWith(this.#hidden) ? null : "replaced";
      this.#hidden = "";
    } else if (before.replacesAll) {
      this.runtimeFate = inputType.startsWith("history") ? null : "kept";
    }
  }
}
