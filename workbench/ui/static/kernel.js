// One view's connection to its Python widget. `close` releases everything that the view held.
import { uniqueId } from "./dom.js";

const PATIENCE_MS = 900;
const CHECK_MS = 500;
const FIRST_PING_MS = 3000;

// anywidget gives a view only a proxy of ipywidgets' model.
async function realModel(model) {
  const widget = await model.widget_manager?.get_model?.(model.get("_comm_id"));
  // anywidget allows a module two seconds to load. If a busy browser takes longer, anywidget still draws the widget,
  // but drops all later messages from the kernel. The module has loaded by now, so they can go straight to ipywidgets'
  // handler.
  const handler = widget && Object.getPrototypeOf(widget.constructor.prototype)._handle_comm_msg;
  if (handler) widget.comm?.on_msg(handler.bind(widget));
  return widget;
}

// "lost" is final: the kernel that held the widget is gone. "offline" ends when the server answers again.
function lineState(model, widget) {
  if (!widget) return "";
  if (!widget.comm_live || widget.comm?.jsServicesComm?.isDisposed) return "lost";
  const kernel = model.widget_manager.kernel;
  if (["restarting", "autorestarting", "terminating", "dead"].includes(kernel?.status)) return "lost";
  return kernel?.connectionStatus && kernel.connectionStatus !== "connected" ? "offline" : "";
}

// Besides the kernel's traits, a view can watch two of its own. `line` is "", "waiting", "offline" or "lost", and
// `unanswered` has the messages that the kernel has not handled yet.
export function connect(model) {
  const own = { line: "", unanswered: [] };
  const ownWatchers = { line: new Set(), unanswered: new Set() };
  const cleanups = [() => own.line === "lost" || lineState(model, widget) === "lost" || model.send({ action: "view", opened: false })];
  let [widget, tickets, pingAfter] = [null, [], FIRST_PING_MS];

  const get = (trait) => (trait in own ? own[trait] : model.get(`_${trait}`));
  function listen(event, callback) {
    model.on(event, callback);
    cleanups.push(() => model.off(event, callback));
  }
  const receive = (kind, callback) => listen("msg:custom", (message, buffers) => message.kind === kind && callback(message, buffers));
  function setOwn(trait, value) {
    if (own[trait] === value) return;
    own[trait] = value;
    for (const update of ownWatchers[trait]) update();
  }

  // Resolves to whether the action succeeded.
  function send(action, details = {}, buffers = undefined) {
    if (own.line === "lost") return Promise.resolve(false);
    return new Promise((resolve) => {
      const [message, ticket] = [{ action, ...details }, uniqueId()];
      tickets.push({ ticket, message, resolve, sent: Date.now() });
      setOwn("unanswered", tickets.map((it) => it.message));
      // The extension's monitor has the server in place of a kernel, and its reply is the answer.
      model.send({ ...message, ticket }, undefined, buffers)?.then?.((succeeded) => settle({ ticket, succeeded }));
    });
  }

  // The kernel handles messages in order, so an answer also stands for any earlier one that was lost.
  function settle({ ticket, succeeded }) {
    for (const { resolve } of tickets.splice(0, tickets.findIndex((it) => it.ticket === ticket) + 1)) resolve(succeeded);
    setOwn("unanswered", tickets.map((it) => it.message));
    checkLine();
  }

  function checkLine() {
    if (own.line === "lost") return;
    const waited = tickets.length ? Date.now() - tickets[0].sent : 0;
    setOwn("line", lineState(model, widget) || (waited > PATIENCE_MS ? "waiting" : ""));
    // The last answer may have been lost too. The pings thin out, since a cell may be busy for hours.
    if (!waited) pingAfter = FIRST_PING_MS;
    else if (waited > pingAfter) {
      pingAfter = 2 * waited;
      send("ping");
    }
  }

  realModel(model).then((found) => (widget = found), console.warn);
  receive("handled", settle);
  model.send({ action: "view", opened: true });
  const timer = setInterval(checkLine, CHECK_MS);
  cleanups.push(() => clearInterval(timer));
  return {
    get,
    send,
    receive,
    watch(traits, draw) {
      const update = () => draw(...traits.map(get));
      for (const trait of traits) trait in own ? ownWatchers[trait].add(update) : listen(`change:_${trait}`, update);
      update();
    },
    onClose: (cleanup) => cleanups.push(cleanup),
    close: () => cleanups.splice(0).forEach((cleanup) => cleanup()),
  };
}
