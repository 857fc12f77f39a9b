// The sidebar: this machine's GPUs, and the runs.

import { ReactWidget } from "@jupyterlab/ui-components";
import * as React from "react";
import type { Feed } from "./feed";
import { icon } from "./icon";
import type { Gpu, Overview, Run } from "./server";
import { gibibytes, steps } from "./wording";

export interface Actions {
  openWorkbench(): void;
  openMonitor(run: Run): void;
  stop(run: Run): void;
}

export class Sidebar extends ReactWidget {
  constructor(
    private readonly feed: Feed,
    private readonly actions: Actions,
  ) {
    super();
    this.id = "training-workbench-sidebar";
    this.title.icon = icon;
    this.title.caption = "Training runs";
    this.addClass("twb-sidebar");
    Object.assign(this.node, { role: "region", ariaLabel: "Training runs" });
    feed.changed.connect(() => this.isVisible && this.update(), this);
  }

  protected override onAfterShow(): void {
    this.feed.watched = true;
    this.update();
  }

  protected override onAfterHide(): void {
    this.feed.watched = false;
  }

  protected render(): React.JSX.Element {
    const { overview, error } = this.feed;
    return (
      <>
        <header className="twb-top">
          <h2>Training</h2>
          <button type="button" className="twb-button twb-primary" onClick={this.actions.openWorkbench}>
            Open workbench
          </button>
        </header>
        {error && (
          <div className="twb-error" role="alert">
            <p>{error}</p>
            <button type="button" className="twb-button" onClick={() => this.feed.refresh()}>
              Try again
            </button>
          </div>
        )}
        {overview && (
          <div className={error ? "twb-body twb-stale" : "twb-body"}>
            <Machine {...overview} />
            <Runs overview={overview} actions={this.actions} />
          </div>
        )}
        {!overview && !error && <output className="twb-quiet">Looking for runs…</output>}
      </>
    );
  }
}

function Machine({ machine, gpus }: Overview) {
  return (
    <section className="twb-machine" aria-label="Machine">
      <h3>Machine</h3>
      <p className="twb-muted">{machine}</p>
      {gpus.map((gpu, index) => (
        // biome-ignore lint/suspicious/noArrayIndexKey: A GPU is known by its index.
        <GpuMeters key={index} gpu={gpu} label={`GPU ${index}`} />
      ))}
    </section>
  );
}

function GpuMeters({ gpu: { name, load, memory }, label }: { gpu: Gpu; label: string }) {
  return (
    <div className="twb-gpu">
      <h4>
        {label} <span className="twb-muted">{name}</span>
      </h4>
      <span>Utilization</span>
      <meter aria-label={`Utilization of ${label}`} value={load ?? 0} max={100} />
      <span>{load === null ? "unknown" : `${load}%`}</span>
      <span>Memory</span>
      <meter aria-label={`Memory of ${label}`} value={memory ? memory.used / memory.total : 0} />
      <span>{memory ? gibibytes(memory) : "unknown"}</span>
    </div>
  );
}

function Runs({ overview: { runs, older }, actions }: { overview: Overview; actions: Actions }) {
  const severalHomes = new Set(runs.map((run) => run.home)).size > 1;
  const active = runs.filter((run) => run.active).length;
  return (
    <section aria-label="Runs">
      <h3>Runs {active > 0 && <span className="twb-count">{active} active</span>}</h3>
      {runs.length === 0 && (
        <p className="twb-quiet">
          <strong>No runs yet</strong>
          Launch one from the workbench. For earlier runs, open their notebook or its folder.
        </p>
      )}
      {/* One list, so that a row keeps the focus when its run ends. */}
      <ul onKeyDown={moveFocus}>
        {runs.map((run) => (
          <RunRow key={run.folder} run={run} showHome={severalHomes} actions={actions} />
        ))}
      </ul>
      {older > 0 && <p className="twb-quiet">{older.toLocaleString("en")} more in the workbench’s Runs tab</p>}
    </section>
  );
}

function RunRow({ run, showHome, actions }: { run: Run; showHome: boolean; actions: Actions }) {
  const opener = React.useRef<HTMLButtonElement>(null);
  const verb = run.status === "stopping" ? "Kill" : "Stop";
  const ownSteps = run.step - run.first_step;
  const done = ownSteps > 0 && run.total ? ownSteps / (run.total - run.first_step) : undefined;
  const stop = () => {
    opener.current?.focus(); // The stop button is about to disappear.
    actions.stop(run);
  };
  return (
    <li className="twb-run" data-status={run.status}>
      <div className="twb-spread">
        <button
          ref={opener}
          type="button"
          className="twb-name"
          title={run.folder}
          aria-label={`Open the monitor of ${run.name}, ${run.status}`}
          onClick={() => actions.openMonitor(run)}
        >
          {run.name}
        </button>
        <span className="twb-status">{run.status}</span>
      </div>
      {showHome && <p className="twb-muted twb-home">in {run.home}</p>}
      {run.active && <progress aria-label={`Progress of ${run.name}`} value={run.status === "queued" ? 0 : done} />}
      <div className="twb-spread">
        <div className="twb-facts twb-muted">
          <p className="twb-steps">
            <span>{steps(run)}</span> <span>{run.loss && `loss ${run.loss}`}</span>
          </p>
          <p className="twb-detail">{run.detail}</p>
        </div>
        {run.stoppable && (
          <button type="button" className="twb-button twb-danger" aria-label={`${verb} ${run.name}`} onClick={stop}>
            {verb}
          </button>
        )}
      </div>
    </li>
  );
}

function moveFocus(event: React.KeyboardEvent<HTMLElement>): void {
  const openers = Array.from(event.currentTarget.querySelectorAll<HTMLElement>(".twb-name"));
  const at = openers.findIndex((opener) => opener.closest("li")?.contains(document.activeElement));
  const to = { ArrowDown: at + 1, ArrowUp: at - 1, Home: 0, End: openers.length - 1 }[event.key];
  if (to === undefined) return;
  event.preventDefault();
  openers[to]?.focus();
}
