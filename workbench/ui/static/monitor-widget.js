import { h } from "./dom.js";
import { frame, noticeView } from "./frame.js";
import { connect } from "./kernel.js";
import { monitorView } from "./monitor.js";

export default {
  render({ model, el }) {
    const kernel = connect(model);
    el.append(frame(noticeView(kernel), h("div.panel", {}, monitorView(kernel, "Reading the run…"))));
    return kernel.close;
  },
};
