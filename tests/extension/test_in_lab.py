"""The extension in real JupyterLab, under a base URL."""

import json
import shutil
from pathlib import Path

import nbformat
import pytest
from playwright.sync_api import expect
from support.lab import SLOW_TO_LOAD, TOKEN, ask, busy_kernel, in_kernel, kernel_says, script_editor, script_text

from workbench import Spec
from workbench.cli.lab import CELL, KERNEL
from workbench.runs.store import events

pytestmark = pytest.mark.slow

LAST_STEP = "document.querySelector('.twb-monitor [data-plot=loss]')?.data?.[0]?.x.at(-1)"
IN_FRONT = ".jp-NotebookPanel:not([style*=hidden])"  # Lab hides the others in a way that `:visible` does not see.
FIRST_FORMS_STEP = LAST_STEP.replace(".twb-monitor", IN_FRONT)


def write_notebook(path, *sources):
    path.parent.mkdir(exist_ok=True)
    cells = list(map(nbformat.v4.new_code_cell, sources))
    nbformat.write(nbformat.v4.new_notebook(cells=cells, metadata={"kernelspec": KERNEL}), path)


def form_in(page, name):
    page.wait_for_function("path => window.jupyterapp?.shell.currentWidget?.context?.path === path", arg=name)
    form = page.locator(f"{IN_FRONT} .wb-root")
    expect(form.get_by_role("tab", name="Set up")).to_be_visible()
    return form


def from_palette(page, command):
    page.evaluate("jupyterapp.commands.execute('apputils:activate-command-palette')")
    page.locator(".lm-CommandPalette-input").fill(command)
    page.locator(".lm-CommandPalette-item", has_text=command).click()


def it_lands_on_a_workbench_and_opening_it_again_keeps_its_form(page, until):
    form_in(page, "workbench.ipynb")
    until(lambda: page.wait_for_timeout(50) or "model_id" in Path("workbench.ipynb").read_text())
    page.reload()
    fsdp = form_in(page, "workbench.ipynb").get_by_role("radio", name="FSDP")
    fsdp.check()
    page.evaluate("jupyterapp.commands.execute('training-workbench:open').then(() => null)")
    expect(fsdp).to_be_checked()


def after_a_restart_it_comes_back_with_its_settings_and_edits(page, toy):
    form, run = form_in(page, "workbench.ipynb"), toy(".")
    form.get_by_role("tab", name="Script").click()
    script_editor(page).press("Control+Home")
    page.keyboard.type("# mine\n")
    form.get_by_role("tab", name="Monitor").click()
    expect(form.locator(".wb-run-heading .wb-status")).to_have_text("running")
    form.get_by_role("tab", name="Set up").click()
    with busy_kernel(page):
        form.get_by_role("radio", name="bf16").check()  # This kernel never sees it.
        old = form.element_handle()
        in_kernel(page, "await kernel.restart();")
    run.stop(force=True)
    old.wait_for_element_state("hidden")

    for label in ("FSDP", "bf16"):
        expect(form.get_by_role("radio", name=label)).to_be_checked()
    form.get_by_role("tab", name="Script").click()
    assert script_text(page).startswith("# mine\n")
    form.get_by_role("button", name="Export").click()
    form.get_by_role("link", name="train.py").click()
    page.wait_for_function("jupyterapp.shell.currentWidget.context.path === 'train.py'")
    assert Path("train.py").read_text().startswith("# mine\n")
    page.evaluate("jupyterapp.shell.currentWidget.close()")
    form.get_by_role("tab", name="Monitor").click()
    expect(form.locator(".wb-run-heading .wb-status")).to_have_text(run.status)
    assert kernel_says(page, "'workbench' in globals()") == "False"
    shutil.rmtree(run.folder)


def the_launcher_card_leaves_a_users_notebook_alone(page):
    own = Path("project", "workbench.ipynb")
    write_notebook(own, f"{CELL}\nopen('was-run', 'w')")
    before = own.read_text()
    page.evaluate("jupyterapp.commands.execute('launcher:create', {cwd: 'project'}).then(() => null)")
    page.locator(".jp-LauncherCard:visible", has_text="Training Workbench").click()
    form_in(page, "project/workbench-2.ipynb")
    assert own.read_text() == before


def the_palette_runs_only_the_workbenchs_cell(page):
    write_notebook(Path("mixed", "workbench.ipynb"), "open('was-run', 'w')", CELL, "open('was-run', 'w')")
    page.evaluate("jupyterapp.commands.execute('filebrowser:go-to-path', {path: 'mixed'}).then(() => null)")
    from_palette(page, "Open Training Workbench")
    form_in(page, "mixed/workbench.ipynb")
    assert list(Path().glob("**/was-run")) == []


def the_sidebar_follows_and_stops_a_run_while_its_kernel_is_busy(page, toy, until):
    from_palette(page, "Show Training Runs")
    sidebar = page.get_by_role("region", name="Training runs")
    expect(sidebar).to_contain_text("No runs yet")
    in_kernel(page, 'kernel.requestExecute({code: \'import time; open("busy", "w"); time.sleep(3600)\'});')
    until(lambda: page.wait_for_timeout(50) or Path("mixed", "busy").exists())
    run = toy("mixed", "custom metric")
    expect(sidebar).to_contain_text("of 6,000")
    bar = sidebar.get_by_role("progressbar")
    expect(bar).not_to_have_attribute("value", bar.get_attribute("value"))

    sidebar.get_by_role("button", name=f"Open the monitor of {run.folder.name}").press("Enter")
    step = page.wait_for_function(LAST_STEP).json_value()
    page.wait_for_function(f"{LAST_STEP} > {step}")
    page.wait_for_function(f"{LAST_STEP.replace('data-plot=loss', 'data-metric=entropy')} > {step}")
    sidebar.get_by_role("button", name=f"Stop {run.folder.name}").click()
    expect(page.locator(".jp-Notification-Toast-info")).to_contain_text(f"{run.folder.name} stopped at step")
    assert run.status == "stopped"
    return run


def its_monitor_resumes_it_with_no_kernel_at_all(page, run):
    page.evaluate("jupyterapp.serviceManager.sessions.shutdownAll()")
    monitor = page.locator(".twb-monitor")
    stopped_at = run.metrics["step"].max()
    monitor.get_by_role("button", name="Resume from step").click()
    page.wait_for_function(f"{LAST_STEP} > {stopped_at}")
    monitor.get_by_role("button", name="Stop").click()
    expect(monitor.locator(".wb-run-heading")).to_contain_text("stopped")


def a_failure_is_notified_with_the_sidebar_closed(page, toy):
    page.evaluate("jupyterapp.shell.collapseLeft()")
    run = toy(".", "raise", out="runs/<b>odd & name")
    toast = page.locator(".jp-Notification-Toast-error")
    expect(toast).to_contain_text("<b>odd & name failed. ValueError: rank one's own error")
    toast.get_by_role("button", name="Open monitor").click()
    expect(page.locator(".twb-monitor:visible .wb-run-heading")).to_contain_text(run.folder.name)


def a_diverged_runs_notification_has_the_advice_and_the_fix(page):
    folder = Path("runs", "diverged")
    folder.mkdir()
    (folder / "train.py").write_text("class Config:\n    learning_rate = 1e6\n")
    Spec(model="./gone").save(folder / "spec.toml")
    events.append(folder / "events.jsonl", "end", status="failed", error="FloatingPointError: The loss is not finite.")
    toast = page.locator(".jp-Notification-Toast-error", has_text="diverged failed")
    expect(toast).to_contain_text("The learning rate of 1e6 is most likely too high. Try 5e-5.")
    expect(toast.get_by_role("button", name="Relaunch with learning rate 5e-5")).to_be_visible()
    toast.get_by_role("button", name="Relaunch").click()
    expect(page.locator(".twb-monitor:visible [data-place=monitor]")).to_contain_text("There is no model at ./gone")


def two_workbenches_keep_apart_survive_a_reload_and_leave_nothing_behind(page, toy, until):
    def open_widgets():
        return kernel_says(page, "sum(Workbench in type(it).__mro__ and bool(it.comm) for it in gc.get_objects())")

    def show_plots_growing():
        step = page.wait_for_function(FIRST_FORMS_STEP).json_value()
        page.wait_for_function(f"{FIRST_FORMS_STEP} > {step}")

    cells = ["import gc, threading\nfrom workbench import Workbench\nWorkbench()", "named = Workbench()\nnamed"]
    write_notebook(Path("pair", "two.ipynb"), *cells)
    run = toy("pair")
    page.evaluate("jupyterapp.commands.execute('docmanager:open', {path: 'pair/two.ipynb'}).then(() => null)")
    page.wait_for_function("jupyterapp.shell.currentWidget?.sessionContext?.session?.kernel?.status === 'idle'")
    page.evaluate("jupyterapp.commands.execute('notebook:run-all-cells').then(() => null)")
    first, second = (page.locator(f"{IN_FRONT} .wb-root").nth(place) for place in (0, 1))
    second.get_by_role("radio", name="FSDP").check()
    until(lambda: kernel_says(page, "named.spec.strategy") == "'fsdp'")
    expect(first.locator("[data-key=strategy]").get_by_role("radio", name="Auto")).to_be_checked()

    first.get_by_role("tab", name="Set up").press("ArrowRight")
    page.keyboard.press("ArrowRight")
    expect(first.locator(".wb-run-heading")).to_contain_text(run.folder.name)
    show_plots_growing()
    page.evaluate("jupyterapp.commands.execute('docmanager:save').then(() => null)")
    page.add_init_script(SLOW_TO_LOAD)
    page.reload()
    show_plots_growing()
    expect(second.get_by_role("radio", name="FSDP")).to_be_checked()

    assert open_widgets() == "2"
    page.evaluate("jupyterapp.commands.execute('notebook:run-all-cells').then(() => null)")
    assert open_widgets() == "2"
    expect(second.get_by_role("radio", name="FSDP")).not_to_be_checked()
    for code in ("kept = Workbench()", "pass"):  # A widget bound to a variable outlives its cell.
        in_kernel(page, f"await kernel.requestExecute({{code: {code!r}}}, true, {{cellId: 'third'}}).done;")
    assert open_widgets() == "3"
    run.stop(force=True)  # An ended run is followed only while it is on screen.
    page.evaluate("jupyterapp.commands.execute('notebook:clear-all-cell-outputs')")
    until(lambda: kernel_says(page, "[it.name for it in threading.enumerate()].count('workbench')") == "0", 60)


def test_the_launcher_sidebar_monitors_and_notifications_in_jupyterlab(page, toy, until):
    """One test, because a server and a page cost more than all of its steps."""
    it_lands_on_a_workbench_and_opening_it_again_keeps_its_form(page, until)
    after_a_restart_it_comes_back_with_its_settings_and_edits(page, toy)
    the_launcher_card_leaves_a_users_notebook_alone(page)
    the_palette_runs_only_the_workbenchs_cell(page)
    run = the_sidebar_follows_and_stops_a_run_while_its_kernel_is_busy(page, toy, until)
    its_monitor_resumes_it_with_no_kernel_at_all(page, run)
    a_failure_is_notified_with_the_sidebar_closed(page, toy)
    a_diverged_runs_notification_has_the_advice_and_the_fix(page)
    two_workbenches_keep_apart_survive_a_reload_and_leave_nothing_behind(page, toy, until)


def write_run(folder, ended):
    folder.mkdir(parents=True)
    (folder / "events.jsonl").write_text(json.dumps({"event": "end", "time": ended, "status": "finished"}) + "\n")


def test_the_routes_need_a_login_and_list_the_newest_runs_of_the_folders_in_use(lab, toy, until):
    for number in range(1, 53):
        write_run(Path("runs", f"old-{number}"), ended=number)
    write_run(Path("project", "runs", "newest"), ended=100)
    routes = f"{lab}workbench/lab"
    for route in ("overview", "front-end", "monitor?folder=runs/old-1"):
        assert ask(f"{routes}/{route}")[0] == 403
    assert ask(f"{routes}/monitor?folder=runs/old-1", {"action": "resume"})[0] == 403

    def listed(query=""):
        _, overview = ask(f"{routes}/overview{query}", token=TOKEN)
        return overview["runs"][0]["home"], overview["runs"][0]["name"], len(overview["runs"]), overview["older"]

    assert listed() == ("runs", "old-52", 50, 2)
    assert listed("?path=project") == listed() == ("project/runs", "newest", 50, 3)
    status, refusal = ask(f"{routes}/monitor?folder=nowhere", token=TOKEN)
    assert status == 404 and "There is no run 'nowhere'" in refusal["message"]
    assert ask(f"{lab}workbench/stop", {"folder": "100%"}, TOKEN)[1]["message"].startswith("There is no run '100%'")
    assert ask(f"{routes}/monitor?folder=runs/old-1", {"no": "action"}, TOKEN)[0] == 400

    toy(".", out="elsewhere/stray")  # It can be found only by its process.
    until(lambda: listed()[:2] == ("elsewhere", "stray"))
