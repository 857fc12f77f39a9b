"""The workbench in real JupyterLab, opened by the `workbench` command and driven through Chromium."""

import csv
import shutil
from pathlib import Path

import psutil
import pytest
from playwright.sync_api import expect
from support.lab import (
    BASE,
    TOKEN,
    ask,
    choose,
    in_kernel,
    open_workbench,
    replace_script,
    script_text,
    type_in,
)

from workbench import Run, Spec, list_runs
from workbench.presets import STARTER
from workbench.runs.launch.processes import kill_trees
from workbench.runs.store import events
from workbench.runs.store.record import Record
from workbench.ui.custom_charts import MAX_CHARTS

pytestmark = pytest.mark.slow

TOY = Path(__file__).parents[1] / "runs" / "toy_train.py"
FIRST_STEP = 900_000  # DeepSpeed may have to compile its kernels first.
CLASSIFIERS_METRICS = ["Loss", "Accuracy", "F1", "ROC-AUC"]
POINTS = "plots => plots.map(plot => plot.data?.[0]?.x.at(-1) ?? 0)"
GROWN = f"before => ({POINTS})([...document.querySelectorAll('.wb-plot')]).every((last, i) => last > before[i])"


def status_of(url, body=None, token=None):
    return ask(url, body, token)[0]


def see_all_plots_grow(page):
    before = page.locator(".wb-plot").evaluate_all(POINTS)
    assert len(before) == 3
    page.wait_for_function(GROWN, arg=before, polling=500)


def test_zero3_with_offload_is_launched_watched_found_again_and_stopped(page, lab):
    open_workbench(page)
    viewer = page.locator(".wb-viewer")
    viewer.get_by_role("button", name="Next").click()
    expect(viewer).to_contain_text("block 2 · 128 tokens")
    expect(viewer.locator("pre mark")).to_be_visible()
    choose(page, "strategy", "DDP")
    choose(page, "offload", "All")
    page.get_by_role("button", name="Set Strategy to ZeRO-3").click()
    type_in(page, "devices", "2")
    page.get_by_text("More settings", exact=True).click()
    page.locator("[data-group=Training] summary").click()
    type_in(page, "batch_size", "4")
    type_in(page, "max_steps", "100000")
    expect(page.locator(".wb-facts").first).to_contain_text("100,000")
    page.get_by_role("tab", name="Script").click()
    previewed = script_text(page)
    page.get_by_role("button", name="Launch", exact=True).click()

    expect(page.locator(".wb-run-heading")).to_contain_text("running")
    (run,) = list_runs()
    spec = Spec.load(run.folder / "spec.toml")
    assert (spec.strategy, spec.offload, spec.devices) == ("zero3", "all", 2)
    assert (run.folder / "train.py").read_text() == previewed
    expect(page.locator(".wb-activity:has-text('Step'), .wb-monitor .wb-error").first).to_be_visible(timeout=FIRST_STEP)
    assert run.status == "running", repr(run)
    see_all_plots_grow(page)
    see_all_plots_grow(page)
    assert page.locator("[data-plot=memory]").evaluate("plot => plot.data.length") == 2

    in_kernel(page, 'kernel.requestExecute({code: \'import time; open("busy", "w"); time.sleep(3600)\'});')
    while not Path("busy").exists():
        page.wait_for_timeout(100)
    see_all_plots_grow(page)
    see_all_plots_grow(page)

    in_kernel(page, "await kernel.restart();")
    expect(page.locator(".wb-run-heading .wb-status")).to_have_text("disconnected")
    expect(page.locator(".wb-root").get_by_role("button", name="Stop")).to_be_disabled()
    open_workbench(page)
    page.get_by_role("tab", name="Runs").click()
    page.get_by_role("button", name=run.folder.name).click()
    see_all_plots_grow(page)
    assert page.locator("[data-plot=loss]").evaluate("plot => plot.data[0].x[0]") == 1

    assert status_of(f"{lab}workbench/stop", {"folder": str(run.folder)}) == 403
    assert status_of(f"{lab}workbench/save", {"folder": str(run.folder)}) == 403
    assert status_of(f"{lab}workbench/stop", {"folder": "nowhere"}, TOKEN) == 404
    assert run.status == "running"
    in_kernel(page, "kernel.requestExecute({code: 'import time; time.sleep(3600)'});")
    with page.expect_response("**/workbench/save") as answer:
        page.get_by_role("button", name="Save now").click()
    assert answer.value.ok
    expect(page.locator(".wb-activity")).to_contain_text("Checkpoint at step")
    expect(page.locator(".wb-pace")).to_contain_text("optimizer and offload")
    page.get_by_role("button", name="Profile the next steps").click()
    expect(page.locator(".wb-pace")).to_contain_text("traces/step-")
    with page.expect_response("**/workbench/stop") as answer:
        page.locator(".wb-root").get_by_role("button", name="Stop").click()
    assert answer.value.ok
    expect(page.locator(".wb-run-heading")).to_contain_text("stopped")
    assert (run.folder / "model" / "config.json").exists()


def test_users_text_stays_text_and_an_edited_script_runs_with_no_server_routes(page):
    markup = "<img src=x onerror=alert(1)>"
    Path("rows.csv").write_text(f"{markup},label\n" + f"{markup} good,{markup}\nbad,sad\n" * 20)
    page.wait_for_function("window.jupyterapp?.shell.currentWidget")
    page.evaluate("document.getElementById('jupyter-config-data').remove()")  # As in VS Code and Colab.
    asked = []
    page.on("request", lambda request: f"{BASE}workbench/" in request.url and asked.append(request.url))
    open_workbench(page)

    page.get_by_text("More settings", exact=True).click()
    page.locator("[data-group=Training] summary").click()
    expect(page.locator("[data-key=class_weights]")).to_be_hidden()
    page.get_by_label("Task", exact=True).select_option("classification")
    expect(page.locator("[data-key=class_weights]")).to_be_visible()
    expect(page.locator("[data-key=dpo_beta]")).to_be_hidden()
    expect(page.locator("[data-key=metric] option:not([hidden])")).to_have_text(CLASSIFIERS_METRICS)
    type_in(page, "train", "rows.csv")
    expect(page.locator(".wb-labels")).to_contain_text(markup)
    page.get_by_role("tab", name="Script").click()
    assert markup in script_text(page)
    assert page.locator(".wb-root img").count() == 0

    replace_script(page, TOY.read_text()).press_sequentially("# one\n# two\n")
    page.get_by_role("tab", name="Set up").click()
    choose(page, "strategy", "FSDP")
    page.get_by_role("tab", name="Script").click()
    expect(page.get_by_text("The form has changed since you edited")).to_be_visible()
    page.get_by_role("button", name="Launch edited script").click()
    see_all_plots_grow(page)
    page.locator(".wb-root").get_by_role("button", name="Stop").click()

    expect(page.locator(".wb-run-heading")).to_contain_text("stopped")
    assert (list_runs()[0].folder / "train.py").read_text() == TOY.read_text() + "# one\n# two\n"
    page.get_by_role("button", name="Resume from step").click()
    expect(page.locator(".wb-run-heading")).to_contain_text("running")
    see_all_plots_grow(page)
    steps = page.locator("[data-plot=loss]").evaluate("plot => plot.data[0].x")
    assert steps == sorted(set(steps))
    assert asked == []


def write_run(name, accuracy, ending, **settings):
    folder = Path("runs", name)
    folder.mkdir(parents=True)
    shutil.copyfile(TOY, folder / "train.py")
    STARTER.replace(**settings).save(folder / "spec.toml")
    Record(created=1e9 + accuracy, predicted_memory=2**31).write(folder)
    events.append(folder / "events.jsonl", "step", step=1, loss=1 - accuracy, memory=[2**30])
    events.append(folder / "events.jsonl", "eval", step=1, split="validation", loss=1.0, accuracy=accuracy)
    events.append(folder / "events.jsonl", "end", **ending)


def test_runs_are_compared_fixed_deleted_and_swept_and_outlive_the_server(page, server, until):
    def button(name):
        return page.locator(".wb-root").get_by_role("button", name=name, exact=True)

    markup, finished = "<img src=x onerror=alert(1)>", {"status": "finished"}
    write_run("hungry", 0.1, {"status": "failed", "error": "torch.OutOfMemoryError: CUDA out of memory."})
    write_run("best", 0.9, finished, seed=10, trust_remote_code=True)
    write_run("second", 0.5, finished, seed=9, logger=markup)
    names = page.locator(".wb-run-table td[data-kind=name]")
    open_workbench(page)
    page.get_by_role("tab", name="Runs").click()

    expect(page.locator(".wb-run-table")).to_contain_text(markup)
    assert page.locator(".wb-root img").count() == 0
    button("Seed").click()
    expect(names).to_have_text(["hungry", "second", "best"])
    headings = page.locator(".wb-run-table th").all_inner_texts()
    assert headings[1:6] == ["Run", "Status", "Validation loss", "Validation accuracy", "Training loss"]
    page.get_by_label("Pick best").check()
    page.get_by_label("Pick second").check()
    page.get_by_label("Validation metric").select_option("accuracy")
    page.wait_for_function("document.querySelector('[data-overlay=validation]').data?.map(t => t.y) == '0.9,0.5'")
    axes = page.locator("[data-overlay=validation] :is(.xtitle, .ytitle)")
    expect(axes).to_have_text(["Step", "Validation accuracy"])
    button("Export CSV").click()
    expect(page.locator("[data-place=runs]")).to_contain_text("Wrote 2 runs to runs.csv")
    assert [line.partition(",")[0] for line in Path("runs.csv").read_text().splitlines()] == ["run", "second", "best"]

    page.get_by_label("Pick best").uncheck()
    button("Export CSV").click()
    expect(page.locator("[data-place=runs]").get_by_role("link")).to_have_text("runs-2.csv")
    (row,) = csv.DictReader(Path("runs-2.csv").read_text().splitlines())
    assert (row["run"], row["seed"]) == ("second", "9")
    Path("runs-2.csv").unlink()
    expect(page.locator("[data-place=runs]")).to_be_hidden()
    button("Delete…").click()
    assert Path("runs/second").exists()
    button("Delete second").click()
    expect(names).to_have_text(["hungry", "best"])
    page.get_by_label("Pick best").check()
    button("Open in the form").click()
    expect(page.locator(".wb-chips")).to_contain_text("Seed10")
    expect(page.locator(".wb-chips")).not_to_contain_text("model's code")
    page.locator(".wb-chips").get_by_role("button", name="Seed", exact=True).click()
    expect(page.locator("[data-key=seed] input")).to_be_focused()

    page.get_by_role("tab", name="Runs").click()
    button("Export for a cluster").click()
    button("Write the files").click()
    expect(page.locator(".wb-commands")).to_contain_text("sbatch train.sbatch")
    button("New sweep").click()
    page.get_by_label("Key to sweep").fill("seed")
    page.get_by_label("Its values").fill("1, many")
    expect(page.locator(".wb-drawer:visible")).to_contain_text("seed cannot be 'many'")
    page.get_by_label("Its values").fill("1, 2")
    button("Launch 2 runs").click()
    expect(page.locator(".wb-run-table .wb-status")).to_have_text(["running", "queued"])
    expect(page.locator("[data-place=sweep]")).to_contain_text("Launched sweep-1, with 2 runs")
    expect(page.locator(".wb-run-table tbody :checked")).to_have_count(2)
    button("Stop sweep").click()
    expect(button("Resume sweep")).to_be_visible()

    page.get_by_label("Runs to show").select_option("")
    button("hungry").click()
    expect(page.locator(".wb-monitor .wb-error")).to_contain_text("The GPU ran out of memory")
    expect(page.locator("[data-plot=memory]")).to_contain_text("predicted 2.00")
    button("Resume with micro-batch size 2").click()
    expect(page.locator(".wb-run-heading")).to_contain_text("running")

    kill_trees([psutil.Process(server.pid)])
    run = Run("hungry")
    killed_at = len(run.metrics)
    until(lambda: len(run.metrics) > killed_at + 3)
    assert run.status == "running"


@pytest.mark.thorough
def test_custom_metrics_are_charted_live_under_their_literal_names_and_follow_a_resume(page):
    def log(kind, **values):
        events.append(Path("runs/mine/events.jsonl"), kind, **values)

    def see_curves(*curves):
        drawn = "document.querySelector('[data-metric]')?.data?.map(({name, y}) => `${name} ${y}`).join('; ')"
        page.wait_for_function(f"expected => {drawn} === expected", arg="; ".join(curves))

    name = "<b>entropy</b> <img src=x onerror=alert(1)>"
    titles = page.locator(".wb-custom-plots figcaption")
    Path("runs/mine").mkdir(parents=True)
    log("start", step=0)
    log("step", step=1, loss=1.0, **{name: 3})
    open_workbench(page)
    page.get_by_role("tab", name="Monitor").click()
    see_curves("training 3")

    log("step", step=2, loss=1.0, **{name: 2}, **{f"<i>{index}": index for index in range(MAX_CHARTS)})
    log("eval", step=2, split="validation", loss=1.0, **{name: 2.5})
    see_curves("training 3,2", "validation 2.5")
    expect(titles).to_have_text([name, *(f"<i>{index}" for index in range(MAX_CHARTS - 1))])
    expect(page.locator(".wb-left-out")).to_contain_text(f"<i>{MAX_CHARTS - 1}")
    assert page.locator(".wb-all-plots :is(img, b, i)").count() == 0

    log("start", step=1)
    log("step", step=2, loss=1.0, **{name: 1})
    see_curves("training 3,1")
    expect(titles).to_have_text([name])
    expect(page.locator(".wb-left-out")).to_be_hidden()
