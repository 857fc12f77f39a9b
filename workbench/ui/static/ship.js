// The Ship section.
import { checkBox, labelled, textBox, unlabelled, workStatus } from "./controls.js";
import { callout, h, redraw, table, uniqueId } from "./dom.js";
import { prose } from "./message.js";

const DESTINATIONS = {
  merged: { title: "Merged model", target: "Folder", help: "Writes one whole model with its model card, for transformers or vLLM, and checks its answers.", done: "Wrote " },
  ollama: { title: "Ollama", target: "Model name", help: "Creates a model in the running Ollama, and checks its prompts and answers there.", done: "Created the Ollama model " },
  hub: { title: "Hugging Face Hub", target: "Repository", help: "Uploads the model and its model card, with the token that this machine is logged in with.", done: "Uploaded to " },
};

function shipmentReport({ to, location, gguf, passed, checks, notes }) {
  const badge = (check) => h("span.status", { "data-verdict": check.passed === null ? "" : check.passed ? "passed" : "failed" }, check.verdict.toLowerCase());
  const unchecked = checks.filter((check) => check.passed === null).length;
  const outcome = !passed ? "A check failed: this model does not behave like the one that you trained." : unchecked || !checks.length ? "Some checks could not be made, so try the model before you rely on it." : "Every check passed.";
  const tone = !passed ? "error" : unchecked || !checks.length ? "warning" : "success";
  const place = location ? [DESTINATIONS[to].done, prose([location])] : "Nothing was shipped";
  return [
    callout(tone, h("p", {}, place, `. ${outcome}`, gguf && ["\nIts GGUF file is ", prose([gguf])])),
    checks.length > 0 && table(["Check", "Result", "Details"], checks.map((check) => [check.name, badge(check), prose(check.detail)])),
    notes.map((note) => h("p.small", {}, prose(note))),
  ];
}

export function shipView(_, request) {
  let [state, to] = [{}, "merged"];
  const group = uniqueId();
  const choice = ([name, { title }]) =>
    h("label.choice", {}, h("input", { type: "radio", name: group, checked: name === to, onchange: () => ((to = name), draw(state)) }), h("span", {}, title));
  const boxes = { merged: textBox(), ollama: textBox(), hub: textBox({ placeholder: "your-name/model-name" }) };
  const fields = Object.entries(boxes).map(([name, box]) => [name, labelled(DESTINATIONS[name].target, box)]);
  const quantize = h("select.input");
  const isPrivate = checkBox("Private", true);
  isPrivate.input.addEventListener("change", () => draw(state));
  fields.push(["ollama", labelled("Quantization", quantize)], ["hub", unlabelled(isPrivate.element)]);
  const [help, output] = [h("div.help"), h("div.stack.shipment")];
  const button = h("button.button.primary", { onclick: () => request("ship", { to, target: boxes[to].value, quantize: quantize.value, private: isPrivate.input.checked }) });

  function draw(next) {
    const { about, doing, error, report } = next;
    if (next.folder !== state.folder) {
      for (const [name, box] of Object.entries(boxes)) box.value = about.targets[name];
      isPrivate.input.checked = true;
    }
    state = next;
    for (const [name, field] of fields) field.hidden = name !== to;
    redraw(help, DESTINATIONS[to].help, String);
    redraw(quantize, about.quantizations, (names) => [h("option", { value: "" }, "None"), names.map((name) => h("option", { value: name }, name))]);
    redraw(button, { merged: "Write and check", ollama: "Create and check", hub: isPrivate.input.checked ? "Upload privately" : "Upload for everyone to see" }[to], String);
    button.disabled = Boolean(doing);
    redraw(output, [doing, error, report], () => [workStatus({ doing, error }), report && shipmentReport(report)]);
  }
  const choices = h("div.choices", { role: "radiogroup", "aria-label": "Ship to" }, Object.entries(DESTINATIONS).map(choice));
  const form = h("div.narrow", {}, h("div.field", {}, h("span.label", {}, "Ship to"), h("div", {}, choices, help)), fields.map(([, field]) => field), unlabelled(button));
  return { element: h("div.stack", {}, form, output), draw };
}
