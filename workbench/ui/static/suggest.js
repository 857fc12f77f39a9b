import { h, redraw, uniqueId } from "./dom.js";

export function suggestions(input) {
  const list = h("datalist", { id: uniqueId() });
  input.setAttribute("list", list.id);
  return { list, offer: (values) => redraw(list, values, () => values.map((value) => h("option", { value }))) };
}

// Offers the kernel's files and folders that begin with what is typed.
export function pathSuggestions(kernel, input) {
  const { list, offer } = suggestions(input);
  let timer;
  const ask = () => {
    clearTimeout(timer);
    timer = setTimeout(() => kernel.send("complete", { text: input.value }), 150);
  };
  input.addEventListener("focus", ask);
  input.addEventListener("input", ask);
  kernel.receive("paths", ({ text, paths }) => text === input.value && offer(paths));
  return list;
}
