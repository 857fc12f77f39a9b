import { h, uniqueId } from "./dom.js";

// `contents` has a title and the panel's content under each name. The browser switches tabs by itself, so that it does
// not wait for a busy kernel, and then calls `onChoose`. `onShow` is called whoever switched.
export function tabSet(contents, onChoose, onShow = () => {}) {
  const tabs = Object.entries(contents).map(([name, [title, content]]) => {
    const panel = h("div.panel", { role: "tabpanel", id: uniqueId(), "aria-label": title }, content);
    const button = h("button.tab", { role: "tab", "aria-controls": panel.id, onclick: () => choose(name) }, title);
    return { name, button, panel };
  });

  function show(chosen) {
    for (const { name, button, panel } of tabs) {
      button.setAttribute("aria-selected", name === chosen);
      button.tabIndex = name === chosen ? 0 : -1;
      panel.hidden = name !== chosen;
    }
    onShow(chosen);
  }

  function choose(name) {
    show(name);
    onChoose(name);
  }

  function onkeydown(event) {
    const at = tabs.findIndex(({ button }) => button === event.target);
    const to = { ArrowLeft: at - 1, ArrowRight: (at + 1) % tabs.length, Home: 0, End: -1 }[event.key];
    if (to === undefined) return;
    event.preventDefault();
    choose(tabs.at(to).name);
    tabs.at(to).button.focus();
  }

  return {
    list: h("div.tabs", { role: "tablist", onkeydown }, tabs.map(({ button }) => button)),
    panels: tabs.map(({ panel }) => panel),
    button: (name) => tabs.find((tab) => tab.name === name).button,
    show,
    choose,
  };
}
