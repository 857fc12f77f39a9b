// The notebook that holds a workbench. The only code ever run from here is CELL itself, never a user's code.

import { PathExt } from "@jupyterlab/coreutils";
import type { IDocumentManager } from "@jupyterlab/docmanager";
import { NotebookActions, NotebookPanel } from "@jupyterlab/notebook";
import type { Contents } from "@jupyterlab/services";
import { liveWidgetIds, widgetIdsOf } from "./outputs";
import { reviveWidgets } from "./reviving";

// workbench/cli/lab.py writes the same notebook, by the same rule.
const CELL = "from workbench import Workbench\n\nWorkbench()";
const NAME = /^workbench(-\d+)?\.ipynb$/;
const KERNEL = { name: "python3", display_name: "Python 3", language: "python" };
const NOTEBOOK = {
  cells: [{ cell_type: "code", id: "workbench", source: CELL, metadata: {}, outputs: [], execution_count: null }],
  metadata: { kernelspec: KERNEL },
  nbformat: 4,
  nbformat_minor: 5,
};

const starting = new WeakSet<NotebookPanel>();

export async function openWorkbench(documents: IDocumentManager, folder: string): Promise<NotebookPanel> {
  const path = await starterPath(documents, folder);
  const panel = documents.openOrReveal(path, "Notebook");
  if (!(panel instanceof NotebookPanel)) throw new Error(`${path} did not open as a notebook.`);
  await panel.sessionContext.ready;
  if (!panel.sessionContext.session?.kernel) await panel.sessionContext.changeKernel({ name: KERNEL.name });
  await showWorkbench(panel);
  return panel;
}

/** The first of workbench.ipynb, workbench-2.ipynb and so on that is new or still has the cell. */
async function starterPath(documents: IDocumentManager, folder: string): Promise<string> {
  const { contents } = documents.services;
  const entries: Contents.IModel[] = (await contents.get(folder, { content: true })).content;
  for (let number = 1; ; number++) {
    const name = number === 1 ? "workbench.ipynb" : `workbench-${number}.ipynb`;
    const existing = entries.find((entry) => entry.name.toLowerCase() === name);
    if (!existing) {
      const path = PathExt.join(folder, name);
      return (await contents.save(path, { type: "notebook", format: "json", content: NOTEBOOK })).path;
    }
    if (existing.name === name && (await hasCell(documents, existing.path))) return existing.path;
  }
}

async function hasCell(documents: IDocumentManager, path: string): Promise<boolean> {
  const open = documents.findWidget(path, "Notebook");
  if (open instanceof NotebookPanel && open.context.isReady) return starterCell(open) !== undefined;
  const saved = await documents.services.contents.get(path, { type: "notebook", content: true }).catch(() => null);
  const cells: { cell_type: string; source: string }[] = saved?.content?.cells ?? [];
  return cells.some((cell) => cell.cell_type === "code" && cell.source === CELL);
}

function starterCell({ content }: NotebookPanel) {
  return content.widgets.find(({ model }) => model.type === "code" && model.sharedModel.getSource() === CELL);
}

/** Runs the starter cell, unless this is another notebook or the cell's widget is alive and would lose its form. */
export async function showWorkbench(panel: NotebookPanel): Promise<void> {
  if (starting.has(panel) || !NAME.test(PathExt.basename(panel.context.path))) return;
  starting.add(panel);
  try {
    const { context, content, sessionContext } = panel;
    await Promise.all([context.ready, sessionContext.ready, panel.revealed]);
    await reviveWidgets(panel);
    if (!starterCell(panel) || (await isAlive(panel))) return;
    const cell = starterCell(panel); // It may have been edited while the kernel was busy.
    if (!cell) return;
    await NotebookActions.runCells(content, [cell], sessionContext);
    // A reloaded page finds the live widget by the saved output. When to save their own cells is up to the user.
    if (content.widgets.length === 1 && starterCell(panel) && context.contentsModel?.writable) {
      await context.save();
    }
  } finally {
    starting.delete(panel);
  }
}

async function isAlive(panel: NotebookPanel): Promise<boolean> {
  const [cell, kernel] = [starterCell(panel), panel.sessionContext.session?.kernel];
  const id = cell && widgetIdsOf(cell.model)[0];
  return Boolean(id && kernel && (await liveWidgetIds(kernel)).includes(id));
}
