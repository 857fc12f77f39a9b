// One view's line to its Python widget. `close` lets go of everything that the view held.

export function connect(model) {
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
