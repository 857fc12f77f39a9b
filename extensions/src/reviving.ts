// Brings a notebook's workbenches and monitors back in a new kernel, from what workbench/ui/static/memento.js stored.
// It runs one call of the workbench's own, and never a cell.

import type { NotebookPanel } from "@jupyterlab/notebook";
import { redrawMissedWidgets } from "./missed-widgets";
import { liveWidgetIds, outputsOf, widgetId, widgetIdsOf } from "./outputs";

const STORAGE_PREFIX = "training-workbench:widget:";

const latest = new WeakMap<NotebookPanel, Promise<void>>();

export function reviveAfterRestarts(panel: NotebookPanel): void {
  const { sessionContext } = panel;
  let isNew = false;
  document.body.dataset.workbenchRevives = ""; // A disconnected widget then says that it will come back.
  sessionContext.kernelChanged.connect(() => void reviveWidgets(panel));
  sessionContext.statusChanged.connect((_, status) => {
    if (status === "restarting" || status === "autorestarting") {
      isNew = true;
      latest.delete(panel); // A request to the old kernel may never be answered.
    } else if (isNew && status === "idle") {
      isNew = false;
      void reviveWidgets(panel);
    }
  });
  void reviveWidgets(panel);
}

/** One attempt at a time. A widget that cannot be revived goes on saying that it is disconnected. */
export function reviveWidgets(panel: NotebookPanel): Promise<void> {
  const attempt = (latest.get(panel) ?? Promise.resolve()).then(() => revive(panel)).catch(console.warn);
  latest.set(panel, attempt);
  return attempt;
}

function storedWidgets(panel: NotebookPanel): { id: string; cellId: string; state: string }[] {
  return [...(panel.model?.cells ?? [])].flatMap((cell) =>
    widgetIdsOf(cell).flatMap((id) => {
      const state = localStorage.getItem(STORAGE_PREFIX + id);
      return state ? [{ id, cellId: cell.id, state }] : [];
    }),
  );
}

async function revive(panel: NotebookPanel): Promise<void> {
  await Promise.all([panel.context.ready, panel.sessionContext.ready]);
  const kernel = panel.sessionContext.session?.kernel;
  const before = storedWidgets(panel).map(({ id }) => id);
  if (!kernel || !before.length) return;
  const alive = await liveWidgetIds(kernel);
  const revived = new Set<string>();
  // Cells may have been run or cleared while the kernel was busy.
  for (const { id, cellId, state } of storedWidgets(panel)) {
    if (alive.includes(id) || !before.includes(id)) continue;
    // A string in JSON is also one in Python. The call leaves no name behind in the user's namespace.
    const code = `__import__("workbench.ui.reviving").ui.reviving.revive(${JSON.stringify(id)}, ${JSON.stringify(state)})`;
    const reply = await kernel.requestExecute({ code, silent: true, stop_on_error: false }, true, { cellId }).done;
    if (reply.content.status === "ok") revived.add(id);
    else console.warn("The workbench could not be revived.", reply.content);
  }
  for (const [renderer, output] of outputsOf(panel)) {
    const oldViews = [...renderer.children()];
    if (!revived.has(widgetId(output) ?? "") || !oldViews.length) continue;
    for (const view of oldViews) view.dispose();
    renderer.show(); // It hides itself when its view is disposed of.
    await renderer.renderModel(output);
  }
  if (revived.size) redrawMissedWidgets(panel).catch(console.warn);
}
