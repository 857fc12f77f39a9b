// The routes of workbench/extension/routes.py and workbench/server.py.

import { URLExt } from "@jupyterlab/coreutils";
import { ServerConnection } from "@jupyterlab/services";

export interface Run {
  folder: string;
  name: string;
  /** The folder that holds the run, relative to the server's root if it is inside it. */
  home: string;
  status: "queued" | "running" | "stopping" | "finished" | "stopped" | "failed" | "unknown";
  active: boolean;
  stoppable: boolean;
  launched: number;
  /** When it ended, if it has. */
  changed: number;
  step: number;
  /** A fork's own steps begin after this one. */
  first_step: number;
  total: number | null;
  loss: string;
  detail: string;
  /** For a failed run: what to do, and the title of its automatic fix. Either may be empty. */
  advice: string;
  fix: string;
}

export interface Gpu {
  name: string;
  load: number | null;
  memory: { used: number; total: number } | null;
}

export interface Overview {
  time: number;
  runs: Run[];
  older: number;
  machine: string;
  gpus: Gpu[];
}

export type Traits = Record<string, unknown>;

const NO_ROUTES =
  "The server has not loaded the workbench. Restart JupyterLab. If that does not help, " +
  "“jupyter server extension list” says why.";

/** Each call rejects with a message that can be shown to the user. */
export class Server {
  constructor(private readonly settings: ServerConnection.ISettings) {}

  overview(path: string): Promise<Overview> {
    return this.ask("lab/overview", { path });
  }

  monitor(folder: string, message?: object): Promise<{ traits: Traits; successor: string | null }> {
    return this.ask("lab/monitor", { folder }, message);
  }

  frontEnd(): Promise<{ module: string; styles: string }> {
    return this.ask("lab/front-end");
  }

  stop(folder: string, force: boolean): Promise<unknown> {
    return this.ask("stop", {}, { folder, force });
  }

  private async ask<T>(route: string, query: Record<string, string> = {}, body?: object): Promise<T> {
    const url = URLExt.join(this.settings.baseUrl, "workbench", route) + URLExt.objectToQueryString(query);
    const request = body ? { method: "POST", body: JSON.stringify(body) } : {};
    const response = await ServerConnection.makeRequest(url, request, this.settings).catch(() => {
      throw new Error("The Jupyter server does not answer. Runs continue without it.");
    });
    if (response.ok) return response.json();
    if ([401, 403].includes(response.status)) throw new Error("The server refused. Reload the page to log in again.");
    const { message } = await response.json().catch(() => ({}));
    throw new Error(message || (response.status === 404 ? NO_ROUTES : `The server answered ${response.status}.`));
  }
}

export function messageOf(error: unknown): string {
  return error instanceof Error ? error.message : String(error);
}
