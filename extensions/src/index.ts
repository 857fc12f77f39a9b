// The two plugins: their commands, and the places in JupyterLab that call them.

import { ILayoutRestorer, type JupyterFrontEnd, type JupyterFrontEndPlugin } from "@jupyterlab/application";
import {
  Dialog,
  ICommandPalette,
  MainAreaWidget,
  Notification,
  showDialog,
  showErrorMessage,
  WidgetTracker,
} from "@jupyterlab/apputils";
import { IDocumentManager } from "@jupyterlab/docmanager";
import { IDefaultFileBrowser } from "@jupyterlab/filebrowser";
import { ILauncher } from "@jupyterlab/launcher";
import { INotebookTracker, type NotebookPanel } from "@jupyterlab/notebook";
import { Feed } from "./feed";
import { cardIconUrl, icon } from "./icon";
import { redrawMissedWidgets } from "./missed-widgets";
import { MonitorPanel } from "./monitor";
import { notifyOfEnds } from "./notifications";
import { reviveAfterRestarts } from "./reviving";
import { messageOf, type Run, Server } from "./server";
import { Sidebar } from "./sidebar";
import { openWorkbench, showWorkbench } from "./starter";

const OPEN = "training-workbench:open";
const SHOW_RUNS = "training-workbench:show-runs";
const OPEN_MONITOR = "training-workbench:open-monitor";
const CATEGORY = "Training Workbench";

const opener: JupyterFrontEndPlugin<void> = {
  id: "training-workbench:opener",
  description: "Opens a running workbench from the launcher and the palette.",
  autoStart: true,
  requires: [IDocumentManager, INotebookTracker],
  optional: [IDefaultFileBrowser, ILauncher, ICommandPalette],
  activate(
    app: JupyterFrontEnd,
    documents: IDocumentManager,
    notebooks: INotebookTracker,
    browser: IDefaultFileBrowser | null,
    launcher: ILauncher | null,
    palette: ICommandPalette | null,
  ) {
    const complain = (error: unknown) => showErrorMessage("Cannot open the workbench", messageOf(error));
    app.commands.addCommand(OPEN, {
      label: ({ isPalette }) => (isPalette ? "Open Training Workbench" : "Training Workbench"),
      caption: "Pick a model, data and a strategy, and watch it train",
      execute: ({ cwd }) => openWorkbench(documents, String(cwd ?? browser?.model.path ?? "")).catch(complain),
    });
    launcher?.add({ command: OPEN, category: "Notebook", rank: 100, kernelIconUrl: cardIconUrl });
    palette?.addItem({ command: OPEN, category: CATEGORY, args: { isPalette: true } });
    const prepare = (panel: NotebookPanel) => {
      reviveAfterRestarts(panel);
      showWorkbench(panel).catch(complain); // The `workbench` command and Binder rely on this to show a live workbench.
      redrawMissedWidgets(panel).catch(console.warn);
    };
    notebooks.forEach(prepare);
    notebooks.widgetAdded.connect((_, panel) => prepare(panel));
    openFileLinks(app);
  },
};

/** The links of workbench/ui/static/message.js would otherwise open a second JupyterLab in a new browser tab. */
function openFileLinks(app: JupyterFrontEnd): void {
  document.addEventListener("click", (event) => {
    const link = event.target instanceof Element && event.target.closest<HTMLElement>("a[data-workbench-path]");
    if (!link || event.ctrlKey || event.metaKey) return;
    event.preventDefault();
    void app.commands.execute("filebrowser:open-path", { path: link.dataset.workbenchPath });
  });
}

const runs: JupyterFrontEndPlugin<void> = {
  id: "training-workbench:runs",
  description: "Lists runs and GPUs in the sidebar, shows monitors, and notifies you when a run ends.",
  autoStart: true,
  optional: [IDefaultFileBrowser, ICommandPalette, ILayoutRestorer],
  activate(
    app: JupyterFrontEnd,
    browser: IDefaultFileBrowser | null,
    palette: ICommandPalette | null,
    restorer: ILayoutRestorer | null,
  ) {
    const server = new Server(app.serviceManager.serverSettings);
    const feed = new Feed(() => server.overview(browser?.model.path ?? ""));
    const openMonitor = ({ folder }: Run) => void app.commands.execute(OPEN_MONITOR, { folder });
    const sidebar = new Sidebar(feed, {
      openWorkbench: () => void app.commands.execute(OPEN),
      openMonitor,
      stop: (run) => void stop(server, run).then(() => feed.refresh()),
    });
    addMonitorCommand(app, server, restorer);
    notifyOfEnds(feed, openMonitor, (run) => {
      openMonitor(run); // It shows how the fix goes, and opens the new run if there is one.
      server.monitor(run.folder, { action: "fix", folder: run.folder }).then(
        ({ successor }) => successor && openMonitor({ ...run, folder: successor }),
        (error) => Notification.error(messageOf(error), { autoClose: false }),
      );
    });
    app.shell.add(sidebar, "left", { rank: 250 });
    restorer?.add(sidebar, sidebar.id);
    app.commands.addCommand(SHOW_RUNS, {
      label: "Show Training Runs",
      execute: () => app.shell.activateById(sidebar.id),
    });
    palette?.addItem({ command: SHOW_RUNS, category: CATEGORY });
  },
};

function addMonitorCommand(app: JupyterFrontEnd, server: Server, restorer: ILayoutRestorer | null): void {
  const tabs = new WidgetTracker<MainAreaWidget<MonitorPanel>>({ namespace: "training-workbench-monitors" });
  const open = (folder: string) => void app.commands.execute(OPEN_MONITOR, { folder });
  app.commands.addCommand(OPEN_MONITOR, {
    label: "Open a Run’s Monitor",
    execute: async (args) => {
      const folder = String(args.folder);
      let tab = tabs.find(({ content }) => content.folder === folder);
      if (!tab) {
        tab = new MainAreaWidget({ content: new MonitorPanel(server, folder, open) });
        Object.assign(tab.title, { label: folder.split(/[\\/]/).pop(), caption: folder, icon });
        app.shell.add(tab, "main");
        await tabs.add(tab);
      }
      app.shell.activateById(tab.id);
    },
  });
  void restorer?.restore(tabs, {
    command: OPEN_MONITOR,
    args: ({ content }) => ({ folder: content.folder }),
    name: ({ content }) => content.folder,
  });
}

/** Kill asks first, because its button replaces Stop, and a double click must not lose the model. */
async function stop(server: Server, run: Run): Promise<void> {
  const force = run.status === "stopping";
  if (force) {
    const { button } = await showDialog({
      title: `Kill ${run.name}?`,
      body: "The run is finishing its step and saving. If you kill it now, it loses all steps since its last checkpoint.",
      buttons: [Dialog.cancelButton({ label: "Let it save" }), Dialog.warnButton({ label: "Kill" })],
      defaultButton: 0,
    });
    if (!button.accept) return;
  }
  await server.stop(run.folder, force).catch((error) => Notification.error(messageOf(error), { autoClose: false }));
}

export default [opener, runs];
