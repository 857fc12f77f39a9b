// The outputs of a notebook, and the widgets that they show.

import { CodeCell } from "@jupyterlab/cells";
import type { NotebookPanel } from "@jupyterlab/notebook";
import type { IRenderMime } from "@jupyterlab/rendermime";
import type { Kernel } from "@jupyterlab/services";

const WIDGET_VIEW = "application/vnd.jupyter.widget-view+json";

export function* outputsOf({ content }: NotebookPanel): Generator<[IRenderMime.IRenderer, IRenderMime.IMimeModel]> {
  for (const cell of content.widgets) {
    if (!(cell instanceof CodeCell)) continue;
    for (const [index, row] of cell.outputArea.widgets.entries()) {
      const [renderer, output] = [[...row.children()].at(-1), cell.model.outputs.get(index)];
      if (output && renderer && "renderModel" in renderer) yield [renderer as IRenderMime.IRenderer, output];
    }
  }
}

export function widgetId({ data }: { data?: object }): string | undefined {
  return (data as Record<string, { model_id: string }> | undefined)?.[WIDGET_VIEW]?.model_id;
}

/** This reads the cell's model, so it also serves a cell that is out of sight and has not been drawn. */
export function widgetIdsOf(cell: { toJSON(): Record<string, unknown> }): string[] {
  return ((cell.toJSON().outputs ?? []) as { data?: object }[]).flatMap((output) => widgetId(output) ?? []);
}

export async function liveWidgetIds(kernel: Kernel.IKernelConnection): Promise<string[]> {
  const { content } = await kernel.requestCommInfo({ target_name: "jupyter.widget" });
  return content.status === "ok" ? Object.keys(content.comms) : [];
}
