// The Chat section.
import { checkBox, labelled, textBox } from "./controls.js";
import { callout, h, redraw } from "./dom.js";
import { prose } from "./message.js";

const SIDES = { base: "Base model", tuned: "Tuned model" };
const SAMPLING = { temperature: ["Temperature", "0"], top_p: ["Top-p", "1"], max_new_tokens: ["Max new tokens", "512"], seed: ["Seed", "random"] };

function answerView(side, answer) {
  const { status, text, notes = [], waiting_for: waitingFor } = answer ?? { status: "absent" };
  const without = { absent: "Not asked", waiting: "Waiting for its turn…", writing: waitingFor || "Waiting for the model…", done: "(an empty answer)" }[status];
  const remark = [status === "stopped" ? "Stopped." : !text && without, ...notes].filter(Boolean).join(" ");
  return h(
    "div.answer",
    { "data-side": side, "data-progress": status },
    h("div.speaker", {}, SIDES[side]),
    text && h("p", {}, text),
    remark && (status === "failed" ? callout("error", h("p", {}, prose(remark))) : h("div.small", {}, remark)),
  );
}

function turnView({ question, answers }, sides) {
  return [h("p.asked", {}, question), h("div.sides", {}, sides.map((side) => answerView(side, answers[side])))];
}

export function chatView(_, request) {
  let state = {};
  let sent = null; // The text stays in its box until the kernel has taken it, so that a refusal loses nothing.
  const system = h("textarea.input", { rows: 2, placeholder: "The chat template's own, if it has one" });
  const boxes = Object.fromEntries(Object.entries(SAMPLING).map(([name, [, placeholder]]) => [name, textBox({ placeholder, inputmode: "decimal" })]));
  const withBase = checkBox("Also ask the base model", true);
  function ask() {
    if (state.doing || !message.value.trim()) return;
    sent = { text: message.value, turns: state.turns?.length ?? 0 };
    const sampling = Object.fromEntries(Object.entries(boxes).map(([name, box]) => [name, box.value]));
    request("ask", { text: message.value, system: state.about.turns ? system.value : "", with_base: state.about.has_base && withBase.input.checked, sampling });
  }
  const onkeydown = (event) => event.key === "Enter" && !event.shiftKey && !event.isComposing && (event.preventDefault(), ask());
  const message = h("textarea.input", { rows: 2, "aria-label": "Your message", placeholder: "Enter sends, and Shift+Enter starts a new line", onkeydown });
  const send = h("button.button.primary", { onclick: ask }, "Send");
  const stop = h("button.button", { onclick: () => request("stop") });
  const clear = h("button.button", { onclick: () => request("clear") }, "Clear");
  const [transcript, hint, mistake] = [h("div.transcript", { role: "log", "aria-label": "The conversation", tabindex: 0 }), h("p.muted.chat-hint"), h("div.stack")];
  const systemField = labelled("System prompt", system);
  const numbers = h("div.sampling", {}, Object.entries(SAMPLING).map(([name, [title]]) => h("label", {}, h("span.small", {}, title), boxes[name])));
  const help = h("div.help", {}, "A temperature of 0 always takes the likeliest token. These apply to both models.");
  const settings = h("details.fold", {}, h("summary", {}, "System prompt and sampling"), h("div.narrow", {}, systemField, h("div.field", {}, h("span.label", {}, "Sampling"), h("div", {}, numbers, help))));

  function drawTurns(turns) {
    const following = transcript.scrollHeight - transcript.scrollTop - transcript.clientHeight < 40;
    const sides = turns.some(({ answers }) => answers.base) ? ["base", "tuned"] : ["tuned"];
    const isLonger = turns.length > transcript.children.length;
    while (transcript.children.length > turns.length) transcript.lastChild.remove();
    while (transcript.children.length < turns.length) transcript.append(h("div.stack"));
    turns.forEach((turn, index) => redraw(transcript.children[index], [turn, sides], () => turnView(turn, sides)));
    if (following || isLonger) transcript.scrollTop = transcript.scrollHeight;
  }

  function draw(next) {
    const { about, turns = [], doing, error } = (state = next);
    if (sent && turns.length > sent.turns) {
      if (message.value === sent.text) message.value = "";
      sent = null;
    }
    drawTurns(turns);
    transcript.hidden = !turns.length;
    hint.hidden = turns.length > 0 && about.turns;
    const opening = about.has_base ? "Each model sees your messages and only its own answers." : "This run has no base model to compare with.";
    redraw(hint, about.turns ? opening : "This model has no chat template, so each message stands alone, and there is no system prompt.", String);
    systemField.hidden = !about.turns;
    withBase.element.hidden = !about.has_base;
    send.disabled = Boolean(doing);
    stop.disabled = doing !== "answering";
    clear.disabled = !turns.length;
    redraw(stop, doing === "stopping" ? "Stopping…" : "Stop", String);
    redraw(mistake, error, () => error && callout("error", h("p", {}, prose(error))));
  }
  const buttons = h("div.spread", {}, h("div.buttons", {}, send, stop, clear), withBase.element);
  return { element: h("div.stack.chat", {}, hint, transcript, message, mistake, buttons, settings), draw };
}
