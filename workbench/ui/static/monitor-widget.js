import { h } from "./dom.js";
import { frame, lineBadge } from "./frame.js";
import { connect } from "./kernel.js";
import { keepMemento } from "./memento.js";
import { noticeView } from "./message.js";
import { monitorView } from "./monitor.js";

export default {
  render({ model, el }) {
    const kernel = connect(model);
    const header = h("header.floating", {}, lineBadge(kernel));
    el.append(frame(kernel, header, [noticeView(kernel, "top"), h("div.panel", {}, monitorView(kernel, "Reading the run…"))]));
    keepMemento(kernel);
    return kernel.close;
  },
};
