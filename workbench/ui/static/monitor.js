import { callout, h, pending, redraw, statusBadge, table } from "./dom.js";
import { fileLink, noticeView, prose } from "./message.js";
import { paceView } from "./pace.js";
import { plotsView } from "./plots.js";
import { samplesView } from "./samples.js";
import { beforeAndAfter } from "./scores.js";
import { controlRun } from "./server.js";

const ACTIVE = ["queued", "running", "stopping"];
const SILENCE_MS = 5000;

function runButtons(kernel) {
  // A button changes or vanishes after a click, and the second half of a double click must not hit what takes its
  // place.
  let resting = false;
  const button = (kind, act) =>
    h(`button.button${kind}`, {
      onclick() {
        act(kernel.get("monitor"));
        rest(true);
        setTimeout(() => rest(false), 2000);
      },
    });
  const save = button("", ({ folder }) => controlRun(kernel, "save", { folder }));
  const stop = button(".danger", ({ folder, status }) => controlRun(kernel, "stop", { folder, force: status === "stopping" }));
  const resume = button("", ({ folder }) => kernel.send("resume", { folder }));
  const report = button("", ({ folder }) => kernel.send("report", { folder }));
  report.append("Save report");
  report.title = "Writes this page as one HTML file, in the run's folder";
  save.append("Save now");
  save.title = "Writes a checkpoint at the end of this step, and continues training";

  function rest(now) {
    resting = now;
    show(kernel.get("monitor"), kernel.get("relaunching"));
  }

  function show(run, relaunching) {
    stop.hidden = !run.within_reach;
    save.hidden = stop.hidden || run.status !== "running";
    resume.hidden = !run.resume;
    report.hidden = !run.folder || !run.step || run.within_reach;
    stop.disabled = resting;
    save.disabled = resting || !run.can_save;
    resume.disabled = resting || relaunching;
    resume.classList.toggle("wb-primary", !run.diagnosis?.fix);
    redraw(stop, run.status === "stopping" ? "Kill without saving" : "Stop", String);
    redraw(resume, run.resume, String);
    stop.title = run.status === "running" ? "Finishes the step, saves a checkpoint and the model, and exits" : "";
  }

  kernel.watch(["monitor", "relaunching"], show);
  return h("div.buttons", {}, report, save, stop, resume);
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

function failure(kernel, { folder, error, diagnosis }, relaunching) {
  if (!diagnosis) return callout("error", h("pre", {}, error));
  const onclick = () => kernel.send("fix", { folder });
  return callout(
    "error",
    h("p", {}, h("strong", {}, diagnosis.cause), "\n", prose(diagnosis.advice)),
    diagnosis.fix && h("button.button.primary", { onclick, disabled: relaunching }, diagnosis.fix),
    h("pre.raw-error", {}, error),
  );
}

function runMessages(kernel, run, relaunching) {
  const { folder, error, notes, model } = run;
  const results = h("button.button", { onclick: () => kernel.send("see_results", { folder }) }, "See the results");
  return [
    error && failure(kernel, run, relaunching),
    run.fork_notes.length > 0 && callout("note", h("p", {}, prose(run.fork_notes.join("\n")))),
    notes.map((note) => callout("warning", h("p", {}, prose(note)))),
    model && callout("success", h("p", {}, "The model is in ", fileLink(model)), results),
  ];
}

// The workbench opens its Results tab instead, and leaves this empty.
function outcomeView(kernel) {
  const root = h("div.stack");
  const more = ["The Results tab of ", h("code", {}, "Workbench()"), " shows where the model fails, and lets you try it, fork the run and ship it."];
  kernel.watch(["outcome", "monitor"], (outcome, run) =>
    redraw(root, outcome.folder === run.folder && outcome, (shown) => shown && [
      shown.busy && pending("Comparing the scores…"),
      shown.error && callout("error", h("p", {}, shown.error)),
      shown.why_not && callout("note", h("p", {}, shown.why_not)),
      shown.changes && beforeAndAfter(shown),
      run.folder && !shown.busy && h("p.small", {}, more),
    ]),
  );
  return root;
}

// An active run's clock changes every second. Not every front end says when its kernel is gone, but a ping that gets
// no answer shows it.
function pingWhenSilent(kernel) {
  let timer;
  kernel.watch(["monitor"], ({ status }) => {
    clearTimeout(timer);
    if (ACTIVE.includes(status)) timer = setTimeout(() => kernel.send("ping"), SILENCE_MS);
  });
  kernel.onClose(() => clearTimeout(timer));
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
    h("div.spread", {}, heading, runButtons(kernel)),
    noticeView(kernel, "monitor"),
    h("div", {}, bar, h("div.spread", {}, activity, clock)),
    messages,
    outcomeView(kernel),
    tiles,
    plots,
    samplesView(kernel),
    paceView(kernel),
    evaluations,
    logView(kernel),
  );
  pingWhenSilent(kernel);
  kernel.watch(["monitor", "relaunching", "line"], (latest, relaunching, line) => {
    // With no kernel to say so, it is not known whether the run still goes on.
    const isCut = (line === "lost" || line === "offline") && ACTIVE.includes(latest.status);
    const run = isCut ? { ...latest, status: "disconnected", activity: `Last seen: ${latest.activity}`, clock: "" } : latest;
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
    const [done, toDo] = [run.step - run.first_step, run.total - run.first_step]; // A fork counts only its own steps.
    const waiting = run.status === "running" && !(done > 0 && toDo > 0);
    if (waiting) bar.removeAttribute("value");
    else bar.value = toDo > 0 ? done / toDo : Number(run.status === "finished");
    redraw(activity, run.activity, String);
    redraw(clock, run.clock, String);
    redraw(messages, [run.folder, run.error, run.diagnosis, run.fork_notes, run.notes, run.model, relaunching], () => runMessages(kernel, run, relaunching));
    redraw(tiles, run.tiles, (all) => all.map(tile));
    redraw(evaluations, run.evaluations, ({ columns, rows }) => rows.length > 0 && [h("h4", {}, "Evaluation"), table(columns, rows)]);
  });
  return h("div", {}, empty, body);
}
