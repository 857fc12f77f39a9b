import { h } from "./dom.js";

// A bar of named parts, with its legend.
export function meter({ title, summary, over, limit, parts }) {
  const described = `${title}: ${summary}. ${parts.map(({ name, size }) => `${name} ${size}`).join(", ")}`;
  const colour = ({ part, name }) => ({ "data-part": part ?? name });
  const stretches = parts.map((it) => h("span", { ...colour(it), title: `${it.name}: ${it.size}`, style: `width: ${100 * it.share}%` }));
  return h(
    "div.meter",
    { "data-meter": title, "data-over": over },
    h("div.spread", {}, h("b", {}, title), h("span.meter-total", {}, summary)),
    h("div.meter-bar", { role: "img", "aria-label": described }, stretches, over && h("i", { style: `left: ${100 * limit}%` })),
    h("div.legend", { "aria-hidden": "true" }, parts.map((it) => h("span", {}, h("i", colour(it)), `${it.name} ${it.size}`))),
  );
}
