"""A real JupyterLab, and a Chromium to drive it."""

import contextlib
import json
import shutil
import socket
import subprocess
import time
import urllib.error
import urllib.request
from pathlib import Path

from playwright.sync_api import expect, sync_playwright

TOKEN = "for-the-test"
BASE = "/user/someone/"  # As on JupyterHub and Binder.
PATIENCE = 120_000  # In milliseconds.
QUIET_CHROMIUM = ["--disable-gpu", "--disable-quic", "--disable-background-networking", "--disable-component-update"]
# anywidget and the extension run the widgets' code from a blob. JupyterLab's own console errors are ignored.
OURS = ("blob:", "anywidget", "training-workbench", f"{BASE}workbench/")
# anywidget logs this on a busy machine. The widgets recover from it, as a reload with SLOW_TO_LOAD shows.
DEADLINE_MISSED = "[anywidget] Failed to initialize model."
SLOW_TO_LOAD = """
    const createObjectURL = URL.createObjectURL;
    URL.createObjectURL = (blob) => {
      if (blob.type !== "text/javascript") return createObjectURL(blob);
      return createObjectURL(new Blob(["await new Promise((done) => setTimeout(done, 2500));", blob], blob));
    };
    // ipywidgets' wait for a widget times out, although the widget arrives in the meantime.
    const setPlainTimeout = window.setTimeout;
    window.setTimeout = (work, delay, ...rest) =>
      setPlainTimeout(work, delay === 100 && new Error().stack.includes("get_model") ? 6000 : delay, ...rest);
"""


def find_chromium():
    return next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None)


def jupyter_folders(home):
    """The variables that keep a server apart from the user's own settings."""
    return {f"JUPYTER_{kind}_DIR": str(home / f".{kind}") for kind in ("CONFIG", "DATA", "RUNTIME")}


@contextlib.contextmanager
def serving(command, folder, environment):
    """Gives the URL and the process of the JupyterLab that `command` starts in `folder`."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    options = [
        "--no-browser",
        "--ip=127.0.0.1",
        f"--port={port}",
        "--ServerApp.port_retries=0",
        f"--IdentityProvider.token={TOKEN}",
        f"--ServerApp.base_url={BASE}",
        "--LabApp.expose_app_in_browser=True",
        "--LabApp.news_url=",
        "--LabApp.extension_manager=readonly",
        "--LabApp.check_for_updates_class=jupyterlab.NeverCheckForUpdate",
    ]
    url, log = f"http://127.0.0.1:{port}{BASE}", folder / ".lab.log"
    with log.open("w") as output:
        server = subprocess.Popen([*command, *options], cwd=folder, env=environment, stdout=output, stderr=output)
    try:
        deadline = time.monotonic() + 300
        while ask(f"{url}api")[0] != 200:
            assert server.poll() is None and time.monotonic() < deadline, log.read_text()
            time.sleep(0.1)
        yield url, server
    finally:
        server.terminate()
        server.wait(120)


def ask(url, body=None, token=None):
    """The status, and the content if it is JSON."""
    headers = {"Authorization": f"token {token}"} if token else {}
    request = urllib.request.Request(url, body and json.dumps(body).encode(), headers)
    try:
        response = urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request, timeout=120)
    except urllib.error.HTTPError as error:
        response = error
    except OSError:
        return None, None
    with response:
        return response.status, json.load(response) if "json" in response.headers.get_content_type() else None


@contextlib.contextmanager
def browsing(url):
    """Gives a page at `url`, and fails at the end if any console error was ours."""
    errors = []

    def note(about):
        if any(ours in about for ours in OURS) and DEADLINE_MISSED not in about:
            errors.append(about)

    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=find_chromium(), args=QUIET_CHROMIUM)
        page = browser.new_page(viewport={"width": 1400, "height": 1100})
        page.set_default_timeout(PATIENCE)
        expect.set_options(timeout=PATIENCE)
        page.on("console", lambda said: said.type == "error" and note(f"{said.location.get('url')} {said.text}"))
        page.on("pageerror", lambda error: note(error.stack or ""))
        page.goto(f"{url}?token={TOKEN}")
        yield page
        browser.close()
    assert not errors, "\n".join(errors)


def in_kernel(page, action):
    """Runs JavaScript in which `kernel` is that of the notebook in front."""
    return page.evaluate(
        f"async () => {{ const kernel = jupyterapp.shell.currentWidget.sessionContext.session.kernel; {action} }}"
    )


def kernel_says(page, code):
    request = f"{{code: '', silent: true, user_expressions: {{it: {json.dumps(code)}}}}}"
    reply = in_kernel(page, f"return (await kernel.requestExecute({request}).done).content.user_expressions.it;")
    return reply["data"]["text/plain"]


def script_editor(page):
    """It holds only the lines near its viewport, so `script_text` reads the text."""
    editor = page.get_by_label("The training script")
    expect(editor).to_be_visible()
    return editor


def script_text(page):
    whole = "element => workbenchLibraries.codemirror.EditorView.findFromDOM(element).state.doc.toString()"
    return script_editor(page).evaluate(whole)


def replace_script(page, text):
    editor = script_editor(page)
    editor.press("Control+a")
    paste = """(element, text) => {
      const clipboardData = new DataTransfer();
      clipboardData.setData("text/plain", text);
      element.dispatchEvent(new ClipboardEvent("paste", {clipboardData, bubbles: true, cancelable: true}));
    }"""
    editor.evaluate(paste, text)
    return editor


def choose(page, key, label):
    page.locator(f"[data-key={key}]").get_by_role("radio", name=label, exact=True).check()


def type_in(page, key, text):
    box = page.locator(f"[data-key={key}] input")
    box.fill(text)
    box.press("Enter")


@contextlib.contextmanager
def busy_kernel(page):
    """The kernel must have this process's working folder."""
    code = "import os, time; open('busy', 'w')\nwhile os.path.exists('busy'): time.sleep(0.05)"
    in_kernel(page, f"kernel.requestExecute({{code: {json.dumps(code)}}});")
    while not Path("busy").exists():
        page.wait_for_timeout(50)
    yield
    Path("busy").unlink()


def open_workbench(page):
    page.wait_for_function("window.jupyterapp?.shell.currentWidget?.sessionContext?.session?.kernel?.status === 'idle'")
    old = page.query_selector(".wb-root")
    page.locator(".jp-Notebook .jp-CodeCell .cm-content").first.click()
    page.keyboard.press("Shift+Enter")
    if old:
        old.wait_for_element_state("hidden")
    expect(page.get_by_text("Ready to launch")).to_be_visible()
