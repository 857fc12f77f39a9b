import { callout, h, redraw, statusBadge, table } from "./dom.js";
import { plotsView } from "./plots.js";
import { stopRun } from "./server.js";

function stopButton(kernel) {
  const button = h("button.button.danger", {
    onclick() {
      const { folder, status } = kernel.get("monitor");
      stopRun(kernel, folder, status === "stopping");
      // It is about to become "Kill", which the second half of a double click must not hit.
      button.disabled = true;
      setTimeout(() => (button.disabled = false), 2000);
    },
  });
  kernel.watch(["monitor"], ({ status }) => {
    button.hidden = status !== "running" && status !== "stopping";
    redraw(button, status === "stopping", (stopping) => (stopping ? "Kill without saving" : "Stop"));
    button.title = status === "stopping" ? "" : "Ends the step, saves the model and exits";
  });
  return button;
}

function logView(kernel) {
  const text = h("pre.log", { tabindex: 0 });
  const toEnd = () => (text.scrollTop = text.scrollHeight);
  const root = h("details.fold", { open: true, ontoggle: toEnd }, h("summary", {}, "Log"), text);
  kernel.watch(["monitor"], ({ log }) => {
    const following = text.scrollHeight - text.scrollTop - text.clientHeight < 24;
    redraw(text, log, () => log || "No output yet.");
    if (following) toEnd();
  });
  const shown = new ResizeObserver(toEnd);
  shown.observe(text);
  kernel.onClose(() => shown.disconnect());
  return root;
}

function runMessages([error, notes, model]) {
  return [
    error && callout("error", h("pre", {}, error)),
    notes.map((note) => callout("warning", h("p", {}, note))),
    model && callout("success", h("p", {}, "The model is in ", h("code", {}, model))),
  ];
}

function tile({ title, value, detail }) {
  return h("div.tile", {}, h("div.caption", {}, title), h("div.value", {}, value), h("div.detail", {}, detail));
}

export function monitorView(kernel, emptyText) {
  const [heading, activity, clock] = [h("div.run-heading"), h("span.activity"), h("span.muted")];
  const [messages, tiles, evaluations] = [h("div.stack"), h("div.tiles"), h("div.evaluations")];
  const bar = h("progress.progress", { "aria-label": "Steps done" });
  const plots = plotsView(kernel);
  const empty = h("p.empty", {}, emptyText);
  const body = h(
    "div.monitor",
    {},
    h("div.spread", {}, heading, stopButton(kernel)),
    h("div", {}, bar, h("div.spread", {}, activity, clock)),
    messages,
    tiles,
    plots,
    evaluations,
    logView(kernel),
  );
  kernel.watch(["monitor"], (run) => {
    body.hidden = !run.name;
    empty.hidden = !body.hidden;
    if (!run.name) return;
    body.dataset.status = run.status;
    redraw(heading, [run.name, run.status, run.about], () => [
      h("strong", {}, run.name),
      statusBadge(run.status),
      h("span.muted", {}, run.about),
    ]);
    tiles.hidden = plots.hidden = !run.step && run.status !== "running"; // A run that died early has only its log.
    const waiting = run.status === "running" && !(run.step && run.total);
    if (waiting) bar.removeAttribute("value");
    else bar.value = run.total ? run.step / run.total : Number(run.status === "finished");
    redraw(activity, run.activity, String);
    redraw(clock, run.clock, String);
    redraw(messages, [run.error, run.notes, run.model], runMessages);
    redraw(tiles, run.tiles, (all) => all.map(tile));
    redraw(evaluations, run.evaluations, ({ columns, rows }) => rows.length > 0 && [h("h4", {}, "Evaluation"), table(columns, rows)]);
  });
  return h("div", {}, empty, body);
}
