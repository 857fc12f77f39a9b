// A text box with a list to pick from. One can always type instead.
import { fill, h, uniqueId } from "./dom.js";

// `offer(text, show)` calls `show({items, more})` once or more. `text` is null until the user has typed.
// An item has a `value`, and may have a `label`, a `detail` and a `group`. One that `opens` is a folder, and one that
// is `checked`, or is not, belongs to a list of which several can be picked.
export function picker(input, { offer, onPick, button = null }) {
  const list = h("div.picks", { id: uniqueId(), role: "listbox", hidden: true, onmousedown: (event) => event.preventDefault() });
  const toggle = h(button ? "button.button" : "button.picker-toggle", { tabindex: button ? 0 : -1, "aria-label": button ? null : "Show the choices", onmousedown: (event) => event.preventDefault(), onclick: () => (list.hidden ? (input.focus(), open(null)) : close()) }, button);
  const root = h("div.picker", {}, input, toggle, list);
  let [items, active, request, asked] = [[], -1, 0, null];
  Object.assign(input, { role: "combobox", ariaExpanded: "false", ariaAutoComplete: "list" });
  input.setAttribute("aria-controls", list.id);

  function open(text) {
    const mine = ++request;
    [asked, active] = [text, -1];
    offer(text, (found) => mine === request && show(found));
  }

  function close() {
    request += 1;
    list.hidden = true;
    input.ariaExpanded = "false";
    input.removeAttribute("aria-activedescendant");
  }

  function show({ items: found, more }) {
    const chosen = items[active]?.value;
    items = found;
    const option = (item, index) => [
      item.group && item.group !== items[index - 1]?.group && h("div.pick-group", { role: "presentation" }, item.group),
      h(
        "div.pick",
        { role: "option", id: `${list.id}-${index}`, "aria-checked": item.checked?.toString(), onclick: () => pick(item) },
        h("span", {}, item.label ?? item.value),
        item.detail && h("span.muted", {}, item.detail),
      ),
    ];
    fill(list, items.map(option), more && h("div.pick-group", { role: "presentation" }, more));
    list.hidden = !items.length && !more;
    input.ariaExpanded = String(!list.hidden);
    mark(items.findIndex(({ value }) => value === chosen));
  }

  function mark(index) {
    active = index;
    const options = [...list.querySelectorAll("[role=option]")];
    options.forEach((option, at) => (option.ariaSelected = String(at === active)));
    options[active]?.scrollIntoView({ block: "nearest" });
    if (options[active]) input.setAttribute("aria-activedescendant", options[active].id);
  }

  function pick(item) {
    if (item.opens) return open(item.value);
    if (!("checked" in item)) close();
    onPick(item);
  }

  input.addEventListener("input", () => open(input.value));
  input.addEventListener("click", () => list.hidden && open(null));
  input.addEventListener("blur", close);
  input.addEventListener("keydown", (event) => {
    const step = { ArrowDown: 1, ArrowUp: -1 }[event.key];
    if (step && list.hidden) open(null);
    else if (step) mark(active < 0 && step < 0 ? items.length - 1 : (active + step + items.length) % items.length);
    else if (event.key === "Enter" && !list.hidden && items[active]) pick(items[active]);
    else return void (["Enter", "Escape"].includes(event.key) && close());
    event.preventDefault();
  });
  return { element: root, refresh: () => list.hidden || offer(asked, show) };
}

// The kernel's suggestions of one `kind`: "path", "data" or "model".
export function kernelOffer(kernel, kind, input) {
  const box = uniqueId();
  let [timer, wanted] = [];
  kernel.receive("suggestions", (found) => found.box === box && found.text === wanted.text && (clearTimeout(timer), wanted.show(found)));
  return (typed, show) => {
    // Browsing begins in the folder of the file that the box names. A name with no suffix may be one on the hub.
    const isPath = /^[/.~]/.test(input.value) || (kind !== "model" && /^[^:]*\.\w+$/.test(input.value));
    wanted = { text: typed ?? (isPath ? input.value.replace(/[^/]*$/, "") : ""), show };
    clearTimeout(timer);
    timer = setTimeout(() => {
      kernel.send("suggest", { box, kind, text: wanted.text });
      timer = setTimeout(() => show({ items: [], more: "Waiting for the kernel…" }), 700);
    }, typed === null || typed.endsWith("/") ? 0 : 250);
  };
}

// Unlike setting `value`, this leaves a step in the box's undo history.
export function enterText(input, text) {
  input.focus();
  input.select();
  const stopSuggesting = (event) => event.stopImmediatePropagation();
  input.addEventListener("input", stopSuggesting, true);
  if (!document.execCommand("insertText", false, text)) input.value = text;
  input.removeEventListener("input", stopSuggesting, true);
}

// A box for a path that is only read when a button is pressed.
export function pathPicker(kernel, input, kind = "path") {
  return picker(input, { offer: kernelOffer(kernel, kind, input), onPick: ({ value }) => enterText(input, value) }).element;
}
