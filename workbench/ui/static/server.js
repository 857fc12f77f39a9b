// The routes of workbench/server.py. Where they are absent (VS Code, Colab), the kernel does the same work.

async function askServer(route, options = {}) {
  const config = JSON.parse(document.getElementById("jupyter-config-data")?.textContent ?? "{}");
  if (!config.baseUrl) return null;
  const headers = { "X-XSRFToken": document.cookie.match(/\b_xsrf=([^;]*)/)?.[1] ?? "" };
  if (config.token) headers.Authorization = `token ${config.token}`;
  const response = await fetch(`${config.baseUrl}workbench/${route}`, { ...options, headers }).catch(() => null);
  return response?.ok ? response : null;
}

// A refused request is also sent to the kernel, which shows the reason.
export async function controlRun(kernel, action, details) {
  const answered = await askServer(action, { method: "POST", body: JSON.stringify(details) });
  if (!answered) kernel.send(action, details);
}

async function plotlySource(kernel) {
  const response = await askServer("plotly.min.js");
  if (response) return response.text();
  return new Promise((resolve) => {
    kernel.receive("plotly", (_, [buffer]) => resolve(new TextDecoder().decode(buffer)));
    kernel.send("plotly");
  });
}

// Cached on the page, because anywidget evaluates this module again for every widget.
export async function loadPlotly(kernel) {
  if (!globalThis.workbenchPlotly) {
    const source = await plotlySource(kernel);
    if (!globalThis.workbenchPlotly) {
      // Loaded as a CommonJS module, because a page's RequireJS would otherwise capture it.
      const module = { exports: {} };
      new Function("module", "exports", "define", source)(module, module.exports);
      globalThis.workbenchPlotly = module.exports;
    }
  }
  return globalThis.workbenchPlotly;
}
