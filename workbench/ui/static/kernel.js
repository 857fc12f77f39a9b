// One view's connection to its Python widget. `close` releases everything that the view held.

// anywidget allows a module two seconds to load. If a busy browser takes longer, anywidget still draws the widget, but
// drops all later messages from the kernel. The module has loaded by now, so they can go straight to ipywidgets'
// handler.
async function recoverFromLoadTimeout(model) {
  const widget = await model.widget_manager?.get_model?.(model.get("_comm_id"));
  const handler = widget && Object.getPrototypeOf(widget.constructor.prototype)._handle_comm_msg;
  if (handler) widget.comm?.on_msg(handler.bind(widget));
}

export function connect(model) {
  recoverFromLoadTimeout(model).catch(console.warn);
  model.send({ action: "view", opened: true });
  const cleanups = [() => model.send({ action: "view", opened: false })];
  const listen = (event, callback) => {
    model.on(event, callback);
    cleanups.push(() => model.off(event, callback));
  };
  return {
    get: (trait) => model.get(`_${trait}`),
    send: (action, details = {}) => model.send({ action, ...details }),
    watch(traits, draw) {
      const update = () => draw(...traits.map((trait) => model.get(`_${trait}`)));
      for (const trait of traits) listen(`change:_${trait}`, update);
      update();
    },
    receive: (kind, callback) => listen("msg:custom", (message, buffers) => message.kind === kind && callback(message, buffers)),
    onClose: (cleanup) => cleanups.push(cleanup),
    close: () => cleanups.splice(0).forEach((cleanup) => cleanup()),
  };
}
