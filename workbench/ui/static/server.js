// The routes of workbench/server.py. Where they are absent (VS Code, Colab), the kernel does the same work.

export function pageConfig() {
  return JSON.parse(document.getElementById("jupyter-config-data")?.textContent ?? "{}");
}

async function askServer(route, options = {}) {
  const config = pageConfig();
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

async function librarySource(kernel, name) {
  const response = await askServer(`${name}.min.js`);
  if (response) return response.text();
  return new Promise((resolve) => {
    kernel.receive("library", (sent, [buffer]) => sent.name === name && resolve(new TextDecoder().decode(buffer)));
    kernel.send("library", { name });
  });
}

// Cached on the page, because anywidget evaluates this module again for every widget.
export async function loadLibrary(kernel, name) {
  const loaded = (globalThis.workbenchLibraries ??= {});
  if (!loaded[name]) {
    const source = await librarySource(kernel, name);
    if (!loaded[name]) {
      // Loaded as a CommonJS module, because a page's RequireJS would otherwise capture it.
      const module = { exports: {} };
      new Function("module", "exports", "define", source)(module, module.exports);
      loaded[name] = module.exports;
    }
  }
  return loaded[name];
}
