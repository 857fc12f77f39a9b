import { callout, fill, h, redraw } from "./dom.js";
import { noticeView } from "./message.js";
import { overlayView } from "./overlay.js";
import { runTable } from "./run-table.js";
import { clusterView, sweepView } from "./sweep.js";

const MAX_CURVES = 64;
const runCount = (count) => `${count.toLocaleString("en")} run${count === 1 ? "" : "s"}`;

function drawers(kernel) {
  const all = [["New sweep", sweepView(kernel)], ["Export for a cluster", clusterView(kernel)]].map(([title, panel]) => ({
    panel,
    button: h("button.button", { onclick: () => open(panel.hidden && panel) }, title),
  }));
  function open(chosen) {
    for (const { panel, button } of all) {
      panel.hidden = panel !== chosen;
      button.setAttribute("aria-expanded", !panel.hidden);
    }
  }
  open(null);
  kernel.receive("swept", () => open(null));
  return { buttons: all.map(({ button }) => button), panels: all.map(({ panel }) => panel) };
}

function sweepControls(kernel) {
  const select = h("select.input", { "aria-label": "Runs to show", onchange: () => kernel.send("show_sweep", { name: select.value }) });
  const act = (action, title, kind = "") => h(`button.button${kind}`, { onclick: () => kernel.send(action, { name: select.value }) }, title);
  const [stop, resume, tally] = [act("stop_sweep", "Stop sweep", ".danger"), act("resume_sweep", "Resume sweep"), h("span.muted")];
  let shown = null;
  kernel.watch(["runs"], ({ sweep = "", sweeps = [], rows = [], tally: words = "" }) => {
    redraw(select, sweeps, () => [h("option", { value: "" }, "All runs"), sweeps.map((name) => h("option", { value: name, selected: name === sweep }, name))]);
    if (sweep !== shown) select.value = shown = sweep;
    select.hidden = !sweeps.length;
    stop.hidden = !sweep || !rows.some(({ status }) => status === "queued" || status === "running");
    resume.hidden = !sweep || rows.some(({ active }) => active) || rows.every(({ status }) => status === "finished");
    redraw(tally, words, String);
  });
  return h("div.buttons", {}, select, stop, resume, tally);
}

export function runsView(kernel) {
  const slots = new Map(); // A picked run keeps its colour while others come and go.
  const table = runTable(kernel, { slots, set: pick });
  const picked = () => table.ordered().filter(({ folder }) => slots.has(folder));
  const folders = (rows) => rows.map(({ folder }) => folder);
  const toForm = h("button.button", { onclick: () => kernel.send("to_form", { folder: picked()[0].folder }) }, "Open in the form");
  const toCsv = h("button.button", { onclick: () => kernel.send("export_runs", { folders: folders(slots.size ? picked() : table.ordered()) }) }, "Export CSV");
  const remove = h("button.button.danger", { onclick: confirmDeleting }, "Delete…");
  const [hint, question] = [h("span.muted"), h("div.stack")];
  const listing = h("div.stack", {}, table.element, h("div.spread", {}, hint, h("div.buttons", {}, toForm, toCsv, remove)), question, noticeView(kernel, "runs"), overlayView(kernel, slots));
  const empty = h("p.empty", {}, "No runs yet. Launch one under Set up.");

  function pick(chosen, isPicked) {
    const taken = new Set(slots.values());
    let slot = 0;
    for (const folder of chosen) {
      while (taken.has(slot)) slot += 1;
      if (!isPicked) slots.delete(folder);
      else if (!slots.has(folder)) slots.set(folder, slot++);
    }
    fill(question);
    kernel.send("pick", { folders: [...slots.keys()].slice(0, MAX_CURVES) });
    draw();
  }

  function confirmDeleting() {
    const chosen = picked();
    const what = chosen.length === 1 ? chosen[0].name : runCount(chosen.length);
    const confirm = () => (kernel.send("delete", { folders: folders(chosen) }), fill(question));
    const keep = h("button.button", { onclick: () => fill(question) }, "Keep");
    const text = h("p", {}, `Delete ${what} permanently, including checkpoints and the model? A synced copy is kept.`);
    fill(question, callout("warning", text, h("div.buttons", {}, keep, h("button.button.danger", { onclick: confirm }, `Delete ${what}`))));
    keep.focus();
  }

  function draw() {
    const { rows } = kernel.get("runs");
    listing.hidden = !rows?.length;
    empty.hidden = rows?.length !== 0;
    if (!rows) return;
    const listed = new Set(folders(rows));
    const gone = [...slots.keys()].filter((folder) => !listed.has(folder));
    if (gone.length) return pick(gone, false);
    table.draw();
    const chosen = picked();
    toForm.disabled = chosen.length !== 1 || !chosen[0].has_spec;
    toForm.title = toForm.disabled ? "Pick one run that was launched from a spec" : "";
    remove.disabled = !chosen.length || chosen.some(({ active }) => active);
    remove.title = remove.disabled ? "Pick runs that have ended" : "";
    const cut = chosen.length > MAX_CURVES ? `; the first ${MAX_CURVES} are drawn` : "";
    redraw(hint, chosen.length ? `${runCount(chosen.length)} picked${cut}` : "Pick runs to compare their curves.", String);
  }

  kernel.send("pick", { folders: [] }); // A reloaded page has none picked.
  kernel.watch(["runs"], draw);
  // A new sweep's runs are picked, so that their curves appear. Its table may arrive after this message.
  let launched = null;
  function pickLaunched() {
    if (!launched || !kernel.get("runs").rows?.some(({ folder }) => folder === launched[0])) return;
    const chosen = launched;
    launched = null;
    slots.clear();
    pick(chosen, true);
  }
  kernel.receive("swept", (sweep) => ((launched = sweep.folders), pickLaunched()));
  kernel.watch(["runs"], pickLaunched);
  const { buttons, panels } = drawers(kernel);
  return h("div.runs", {}, h("div.spread", {}, sweepControls(kernel), h("div.buttons", {}, buttons)), panels, noticeView(kernel, "sweep"), empty, listing);
}
