// The Results tab: a picked run, and one of its sections at a time.
import { chatView } from "./chat.js";
import { callout, h, pending, redraw, statusBadge } from "./dom.js";
import { evaluationView } from "./evaluation.js";
import { failuresView } from "./failures.js";
import { forkView } from "./fork.js";
import { prose } from "./message.js";
import { predictView } from "./predict.js";
import { shipView } from "./ship.js";
import { tabSet } from "./tabs.js";

const SECTIONS = {
  scores: ["Scores", evaluationView],
  failures: ["Failures", failuresView],
  predict: ["Predict", predictView],
  chat: ["Chat", chatView],
  fork: ["Fork", forkView],
  ship: ["Ship", shipView],
};

// A view takes the kernel and a function that sends its requests, and gives its element and the function that draws a
// state. It gets only states of the run that the picker shows, however late the kernel is.
function sectionView(kernel, name, view, picked) {
  const { element, draw } = view(kernel, (request, details) => kernel.send("request", { folder: picked(), section: name, request, ...details }));
  const instead = h("div.stack");
  function update() {
    const state = kernel.get(name);
    const about = state.folder === picked() ? state.about : null;
    element.hidden = !about || Boolean(about.why_not);
    redraw(instead, element.hidden && { ...about }, () =>
      element.hidden && (!about ? pending("Reading the run…") : about.is_error ? callout("error", h("p", {}, prose(about.why_not))) : h("p.empty", {}, prose(about.why_not))),
    );
    if (!element.hidden) draw(state);
  }
  kernel.watch([name], update);
  return { name, content: [instead, element], update };
}

export function resultsView(kernel) {
  let picked = "";
  let awaited = false; // The kernel has not yet confirmed the user's pick.
  const select = h("select.input", { "aria-label": "Run", onchange: () => (pick(select.value), kernel.send("pick_run", { folder: picked })) });
  const sections = Object.entries(SECTIONS).map(([name, [, view]]) => sectionView(kernel, name, view, () => picked));
  const tabs = tabSet(
    Object.fromEntries(sections.map(({ name, content }) => [name, [SECTIONS[name][0], content]])),
    (name) => kernel.send("section", { name }),
  );
  const facts = h("div.buttons");
  const body = h("div.results", {}, h("div.spread", {}, h("div.buttons", {}, select, facts), tabs.list), tabs.panels);
  const empty = h("p.empty", {}, "No runs yet. Launch one under Set up.");

  function pick(folder) {
    [picked, awaited] = [folder, true];
    draw(kernel.get("results"));
  }

  function draw({ runs, folder, status, steps }) {
    body.hidden = !runs?.length;
    empty.hidden = runs?.length !== 0;
    if (body.hidden) return;
    awaited &&= folder !== picked && runs.some((run) => run.folder === picked);
    if (!awaited) picked = folder;
    redraw(select, runs, () => runs.map((run) => h("option", { value: run.folder }, run.name)));
    select.value = picked;
    redraw(facts, !awaited && [status, steps], () => !awaited && [statusBadge(status), h("span.muted", {}, `step ${steps}`)]);
    sections.forEach(({ update }) => update());
  }

  tabs.show(kernel.get("section"));
  kernel.receive("results", ({ folder }) => (tabs.show("scores"), pick(folder)));
  kernel.watch(["results"], draw);
  return h("div", {}, empty, body);
}
