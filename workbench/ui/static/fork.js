// The Fork section.
import { withCommas } from "./cells.js";
import { labelled, textBox, unlabelled, workStatus } from "./controls.js";
import { callout, h, redraw } from "./dom.js";
import { keyLines } from "./keys.js";
import { prose } from "./message.js";
import { pathPicker } from "./picker.js";

export function forkView(kernel, request) {
  let state = {};
  const start = h("select.input", { onchange: explainSteps });
  const [steps, rate, train] = [textBox({ inputmode: "numeric", oninput: explainSteps }), textBox(), textBox()];
  const [stepsHelp, output] = [h("div.help"), h("div.stack")];
  const others = keyLines(kernel, { key: { placeholder: "A key, such as schedule", "aria-label": "Key to change" }, value: { placeholder: "Its value", "aria-label": "Its value" } });

  function explainSteps() {
    const [from, more, { total }] = [Number(start.value), Number(steps.value), state.about];
    steps.placeholder = total > from ? withCommas(total - from) : "";
    const unset = total > from ? `Left empty, it trains up to step ${withCommas(total)}, as this run was set to.` : "This run was set to end at that step, so give more steps here, or epochs under Other keys.";
    redraw(stepsHelp, Number.isInteger(more) && more > 0 ? `The new run ends at step ${withCommas(from + more)}.` : unset, String);
  }

  function launch() {
    const usual = [["learning_rate", rate.value.trim()], ["train", train.value.trim()]].filter(([, value]) => value);
    // A line that is half filled goes to the kernel too, which refuses it.
    const added = others.typed().filter((line) => line.some(Boolean));
    request("fork", { step: Number(start.value), more_steps: steps.value, settings: [...usual, ...added] });
  }
  const button = h("button.button.primary", { onclick: launch }, "Launch the fork");

  function draw(next) {
    if (next.folder !== state.folder) {
      steps.value = rate.value = train.value = "";
      others.clear();
    }
    const chosen = next.folder === state.folder && start.value;
    const { folder, about, doing, error, forked } = (state = next);
    redraw(start, [folder, about.points], () => about.points.map(({ step, title }) => h("option", { value: step, selected: String(step) === chosen }, title)));
    rate.placeholder = about.learning_rate;
    train.placeholder = about.train;
    explainSteps();
    button.disabled = Boolean(doing);
    redraw(output, [doing, error, forked], () => [
      workStatus({ doing, error }),
      forked && callout("success", h("p", {}, `Launched ${forked.name}.`), h("button.link", { onclick: () => kernel.send("open", { folder: forked.folder }) }, "Open its monitor")),
      forked && callout("note", h("p", {}, prose(forked.notes.join("\n")))),
    ]);
  }
  const fields = [
    labelled("Start from", start),
    labelled("More steps", steps, stepsHelp),
    labelled("Learning rate", rate),
    labelled("Training data", pathPicker(kernel, train, "data")),
    h("div.field", {}, h("span.label", {}, "Other keys"), h("div.stack.other-keys", {}, others.elements, others.adder)),
    unlabelled(button),
  ];
  const about = h("p.muted", {}, "Starts a new run that goes on from this one, which stays as it is. What you leave empty is as in this run.");
  return { element: h("div.stack.narrow", {}, about, h("div", {}, fields), output), draw };
}
