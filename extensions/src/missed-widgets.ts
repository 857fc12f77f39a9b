// After a reload on a busy machine, ipywidgets may stop waiting for a widget just as it arrives, and never retries.

import type { NotebookPanel } from "@jupyterlab/notebook";
import { outputsOf } from "./outputs";

const GAVE_UP = "Error displaying widget: model not found";
const WATCHED_MS = 60_000;

/** Each widget is retried once. One whose kernel is gone fails again with the same message. */
export async function redrawMissedWidgets(panel: NotebookPanel): Promise<void> {
  const retried = new WeakSet<object>();
  await Promise.all([panel.sessionContext.ready, panel.revealed]);
  for (const deadline = Date.now() + WATCHED_MS; Date.now() < deadline && !panel.isDisposed; ) {
    for (const [renderer, output] of outputsOf(panel)) {
      if (retried.has(renderer) || !renderer.hasClass("jupyter-widgets") || renderer.node.textContent !== GAVE_UP)
        continue;
      retried.add(renderer);
      renderer.removeClass("jupyter-widgets");
      void renderer.renderModel(output);
    }
    await new Promise((resolve) => setTimeout(resolve, 500));
  }
}
