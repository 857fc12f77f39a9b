// Notifies the user when a run ends.

import { Notification } from "@jupyterlab/apputils";
import type { Feed } from "./feed";
import type { Overview, Run } from "./server";
import { steps } from "./wording";

const SHOWN_MS = 10_000;

export function notifyOfEnds(feed: Feed, openMonitor: (run: Run) => void, applyFix: (run: Run) => void): void {
  let before: Overview | null = null;
  feed.changed.connect(() => {
    for (const run of before && feed.overview ? justEnded(before, feed.overview) : []) {
      const actions = [{ label: "Open monitor", callback: () => openMonitor(run) }];
      if (run.status === "failed") {
        if (run.fix) actions.unshift({ label: run.fix, callback: () => applyFix(run) });
        Notification.error(`${run.name} failed. ${run.detail} ${run.advice}`.trim(), { actions, autoClose: false });
      } else {
        const tell = run.status === "finished" ? Notification.success : Notification.info;
        tell(ending(run), { actions, autoClose: SHOWN_MS });
      }
    }
    before = feed.overview;
  });
}

/** A run that the previous overview lacks may have been launched just before it, so its end time decides. */
function justEnded(before: Overview, now: Overview): Run[] {
  const earlier = new Map(before.runs.map((run) => [run.folder, run]));
  return now.runs.filter((run) => {
    const was = earlier.get(run.folder);
    return !run.active && (was ? was.active || was.launched !== run.launched : run.changed > before.time);
  });
}

function ending(run: Run): string {
  const how = run.status === "unknown" ? "stopped writing events" : run.status;
  return `${run.name} ${how}${run.step ? ` at ${steps(run)}` : ""}${run.loss && `, with loss ${run.loss}`}.`;
}
