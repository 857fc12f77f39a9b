// A run's monitor in its own tab. It is the notebook widget's module, with the server standing in for a kernel.

import { Poll } from "@lumino/polling";
import { Widget } from "@lumino/widgets";
import { messageOf, type Server, type Traits } from "./server";

const REFRESH_MS = 500;
const LONGEST_BACKOFF_MS = 10_000;

type Listener = () => void;
type Render = (view: { model: ServedModel; el: HTMLElement }) => () => void;

/** As much of anywidget's model as workbench/ui/static/kernel.js uses. */
class ServedModel {
  private traits: Traits = {};
  private readonly listeners = new Map<string, Set<Listener>>();

  constructor(readonly send: (message: object) => Promise<boolean>) {}

  get(name: string): unknown {
    return this.traits[name];
  }

  on(event: string, listener: Listener): void {
    this.listeners.set(event, (this.listeners.get(event) ?? new Set()).add(listener));
  }

  off(event: string, listener: Listener): void {
    this.listeners.get(event)?.delete(listener);
  }

  update(traits: Traits): void {
    const changed = Object.keys(traits).filter((key) => JSON.stringify(traits[key]) !== JSON.stringify(this.get(key)));
    this.traits = traits;
    for (const name of changed) {
      for (const listener of this.listeners.get(`change:${name}`) ?? []) listener();
    }
  }
}

let loaded: Render | undefined;

async function loadRender(server: Server): Promise<Render> {
  if (loaded) return loaded;
  const { module, styles } = await server.frontEnd();
  const url = URL.createObjectURL(new Blob([module], { type: "text/javascript" }));
  const render: Render = (await import(/* webpackIgnore: true */ url)).default.render;
  URL.revokeObjectURL(url);
  // These go before the styles of any widget in a notebook, which extend them and must take precedence.
  document.head.prepend(Object.assign(document.createElement("style"), { textContent: styles }));
  loaded = render;
  return render;
}

export class MonitorPanel extends Widget {
  private readonly status = Object.assign(document.createElement("p"), { role: "status" });
  private readonly model = new ServedModel((message) => this.send(message));
  private readonly poll: Poll;
  private closeView?: () => void;

  constructor(
    private readonly server: Server,
    readonly folder: string,
    private readonly openMonitor: (folder: string) => void,
  ) {
    super();
    this.addClass("twb-monitor");
    this.node.tabIndex = -1;
    this.node.append(this.status);
    this.say("twb-quiet", "Reading the run…");
    this.poll = new Poll({
      name: `training-workbench:monitor:${folder}`,
      frequency: { interval: REFRESH_MS, backoff: true, max: LONGEST_BACKOFF_MS },
      standby: () => !this.isVisible || document.hidden,
      factory: () => this.refresh(),
    });
  }

  override dispose(): void {
    if (this.isDisposed) return;
    super.dispose();
    this.poll.dispose();
    this.closeView?.();
  }

  private async refresh(): Promise<void> {
    try {
      const [render, traits] = await Promise.all([loadRender(this.server), this.exchange()]);
      if (this.isDisposed) return;
      this.model.update(traits);
      this.closeView ??= render({ model: this.model, el: this.node });
      this.say("", "");
    } catch (error) {
      this.say("twb-error", messageOf(error));
      throw error;
    }
  }

  /** Resolves to whether the server took the message. */
  private async send(message: object): Promise<boolean> {
    if (this.isDisposed) return false;
    try {
      await this.exchange(message);
      return true;
    } catch (error) {
      this.say("twb-error", messageOf(error));
      return false;
    }
  }

  private async exchange(message?: object): Promise<Traits> {
    const { traits, successor } = await this.server.monitor(this.folder, message);
    if (successor) this.openMonitor(successor);
    return traits;
  }

  private say(className: string, text: string): void {
    if (this.status.textContent !== text) Object.assign(this.status, { className, textContent: text });
  }
}
