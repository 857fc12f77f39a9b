// CodeMirror, set up for the training script. Its runtime can be folded away, and is always part of the text.

export const RUNTIME_MARKER = "# === Runtime";

// The numbers, from 1, of the lines that begin with the marker.
export function markerLines(text) {
  return text.split("\n").flatMap((line, index) => (line.startsWith(RUNTIME_MARKER) ? [index + 1] : []));
}

export function lineCount(text) {
  return text.split("\n").length - Number(text === "" || text.endsWith("\n"));
}

// JupyterLab's colours, with a light fallback for front ends that define none.
function highlighting({ HighlightStyle, syntaxHighlighting, tags }) {
  const styles = [
    ["keyword", "#008000", [tags.keyword, tags.bool, tags.null]],
    ["string", "#ba2121", [tags.string]],
    ["comment", "#408080", [tags.comment]],
    ["number", "#080", [tags.number]],
    ["operator", "#a2f", [tags.operator, tags.meta]],
    ["def", "#00f", [tags.function(tags.definition(tags.variableName)), tags.definition(tags.className)]],
  ];
  return syntaxHighlighting(HighlightStyle.define(styles.map(([name, fallback, tag]) => ({ tag, color: `var(--jp-mirror-editor-${name}-color, ${fallback})` }))));
}

// `cm` is the library. `onUpdate` is told of each change to the text or the folds, and whether the user edited.
export function scriptEditor(cm, parent, { onUpdate, onBlur }) {
  const fromKernel = cm.Annotation.define();
  const editable = new cm.Compartment();
  const extensions = [
    cm.lineNumbers(),
    cm.foldGutter(),
    cm.codeFolding({ placeholderText: "…" }),
    cm.history(),
    cm.drawSelection(),
    cm.indentOnInput(),
    cm.indentUnit.of("    "),
    cm.bracketMatching(),
    cm.search({ top: true }),
    cm.pythonLanguage,
    highlighting(cm),
    cm.keymap.of([...cm.defaultKeymap, ...cm.historyKeymap, ...cm.searchKeymap, cm.indentWithTab]),
    cm.EditorView.contentAttributes.of({ "aria-label": "The training script" }),
    cm.EditorView.domEventHandlers({ blur: () => void onBlur() }),
    cm.EditorView.updateListener.of((update) => onUpdate(update.docChanged && !update.transactions.some((it) => it.annotation(fromKernel)))),
    editable.of([]),
  ];
  const view = new cm.EditorView({ parent, extensions });
  const scans = new WeakMap(); // The text is scanned once for each version of it, and not at each move of the caret.

  function scan() {
    const { doc } = view.state;
    if (!scans.has(doc)) {
      const text = doc.toString();
      const markers = markerLines(text);
      const marker = markers.length === 1 && markers[0] < lineCount(text) && doc.line(markers[0]);
      scans.set(doc, { text, markers, runtime: marker && { from: marker.to, to: doc.length, lines: lineCount(text) - marker.number + 1 } });
    }
    return scans.get(doc);
  }

  function runtimeFold() {
    let [{ runtime }, found] = [scan(), null];
    if (runtime) cm.foldedRanges(view.state).between(runtime.from, runtime.from, (from, to) => void (found = { from, to }));
    return found;
  }

  function fold(isFolded, shouldScroll = false) {
    const [{ runtime }, current] = [scan(), runtimeFold()];
    if (!runtime || isFolded === Boolean(current)) return;
    const effects = [isFolded ? cm.foldEffect.of({ from: runtime.from, to: runtime.to }) : cm.unfoldEffect.of(current)];
    // A fold opens again if the caret is inside it.
    const selection = isFolded && view.state.selection.main.to > runtime.from ? { anchor: view.state.doc.lineAt(runtime.from).from } : undefined;
    view.dispatch({ effects, selection });
    if (shouldScroll) view.scrollDOM.scrollTop = view.lineBlockAt(runtime.from).top - view.scrollDOM.clientHeight / 3;
  }

  // A script that follows the form starts a new history. One that replaces the user's edits is a step in theirs.
  function setText(text, isUndoable) {
    const [wasFolded, top] = [!scan().runtime || Boolean(runtimeFold()), view.scrollDOM.scrollTop];
    if (isUndoable) view.dispatch({ changes: { from: 0, to: view.state.doc.length, insert: text }, selection: { anchor: 0 }, annotations: [fromKernel.of(true), cm.isolateHistory.of("full")] });
    else view.setState(cm.EditorState.create({ doc: text, extensions }));
    fold(wasFolded);
    view.scrollDOM.scrollTop = top;
  }

  return {
    scan,
    setText,
    fold,
    isFolded: () => Boolean(runtimeFold()),
    lock: (isLocked) => view.state.readOnly !== isLocked && view.dispatch({ effects: editable.reconfigure(cm.EditorState.readOnly.of(isLocked)) }),
    focus: () => view.focus(),
    destroy: () => view.destroy(),
  };
}
