import { h, redraw } from "./dom.js";
import { fileLink, noticeView, prose } from "./message.js";
import { meter } from "./meter.js";
import { controlRun } from "./server.js";

export function paceView(kernel) {
  const [bar, advice, trace] = [h("div"), h("p.advice"), h("span.muted", { role: "status" })];
  const onclick = () => controlRun(kernel, "profile", { folder: kernel.get("monitor").folder });
  const profile = h("button.button", { onclick, title: "Writes a trace that ui.perfetto.dev opens" }, "Profile the next steps");
  const root = h("section.pace", {}, bar, advice, h("div.buttons", {}, profile, trace), noticeView(kernel, "pace"));
  kernel.watch(["monitor"], (run) => {
    root.hidden = !run.pace;
    profile.hidden = !run.within_reach || run.status !== "running";
    redraw(bar, run.pace, (pace) => pace && meter({ title: "Where a step's time goes", ...pace }));
    redraw(advice, run.pace?.advice, (parts) => (parts?.length ? [h("b", {}, "To go faster: "), prose(parts)] : "No single change would speed up this run much."));
    redraw(trace, run.trace, (file) => file && ["Open ", fileLink(file), " at ui.perfetto.dev"]);
  });
  return root;
}
