// Messages as ui/messages.py describes them, and the notices of ui/notices.py.
import { callout, h, redraw, table } from "./dom.js";
import { pageConfig } from "./server.js";

// JupyterLab can open only what is under its root folder. The extension opens it in this page, and without the
// extension it opens in a new browser tab.
export function fileLink({ text, path, from_home: fromHome }) {
  const { serverRoot, baseUrl, treeUrl } = pageConfig();
  const root = serverRoot && `${serverRoot.replace(/\/$/, "")}/`;
  const inside = root && [path, fromHome].find((it) => it.startsWith(root))?.slice(root.length);
  if (!inside || !treeUrl) return h("code", { title: path }, text);
  const href = `${baseUrl}${treeUrl.replace(/^\//, "")}/${inside.split("/").map(encodeURIComponent).join("/")}`;
  return h("a.file", { href, target: "_blank", rel: "noopener", title: path, "data-workbench-path": inside }, text);
}

// The form listens for this event, and shows the field.
function settingLink({ text, key }) {
  const onclick = ({ target }) => target.dispatchEvent(new CustomEvent("workbench-reveal", { bubbles: true, detail: key }));
  return h("b.setting", { onclick, title: key }, text);
}

// A plain string may still have commands in backticks.
export function prose(message) {
  if (typeof message === "string") return message.split(/`([^`\n]+)`/).map((part, index) => (index % 2 ? h("code", {}, part) : part));
  return message.map((part) => (typeof part === "string" ? part : part.path ? fileLink(part) : part.key ? settingLink(part) : h("code", {}, part.text)));
}

function changeTable(changes) {
  const value = (text) => text || h("span.muted", {}, "not set");
  return table(["Setting", "From", "To"], changes.map((it) => [settingLink({ text: it.title, key: it.key }), value(it.old), value(it.new)]));
}

export function noticeView(kernel, place) {
  const root = h("div.notice", { "data-place": place });
  const dismiss = () => h("button.reset", { onclick: () => kernel.send("dismiss", { place }), "aria-label": "Dismiss", title: "Dismiss" }, "×");
  const button = (title) => h(title === "Undo" ? "button.link" : "button.button", { onclick: () => kernel.send("press", { place, button: title }) }, title);
  function draw({ severity, parts, changes, remarks, folded, buttons, commands }) {
    const list = changes.length > 0 && h("div.changed", { hidden: folded }, changeTable(changes), remarks.length > 0 && h("p.small", {}, prose(remarks)));
    const toggle = h("button.link", { "aria-expanded": "false", onclick: () => (toggle.ariaExpanded = !(list.hidden = !list.hidden)) }, "What changed");
    const actions = h("div.buttons", {}, list && folded && toggle, buttons.map(button), dismiss());
    return callout(severity, h("p", {}, prose(parts)), actions, list, commands && h("pre.commands", {}, commands));
  }
  let shown = JSON.stringify(kernel.get("notices")?.[place]);
  kernel.watch(["notices"], ({ [place]: notice } = {}) => {
    redraw(root, notice, () => notice && draw(notice));
    // It is beside its control, but that may be on the screen's last line.
    const isNew = shown !== (shown = JSON.stringify(notice));
    if (isNew && notice && root.parentElement?.contains(document.activeElement)) root.scrollIntoView({ block: "nearest" });
  });
  return root;
}
