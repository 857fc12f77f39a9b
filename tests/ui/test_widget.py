"""The widget driven by the messages that the browser sends."""

import json
import shutil
import subprocess
import sys
import threading
from pathlib import Path

import pytest
from ipywidgets import Widget
from ipywidgets.widgets.widget import _instances

from workbench import Run, Spec, Workbench, list_runs
from workbench.errors import UserError
from workbench.hardware import detect
from workbench.planning.probe import helper
from workbench.planning.rows import client
from workbench.presets import PRESETS, STARTER
from workbench.runs.trained import serving
from workbench.ui.feed import Feed
from workbench.ui.messages import as_plain_text
from workbench.ui.reviving import revive


def send(bench, action, **details):
    bench._handle_custom_msg({"action": action, **details}, [])


def notice(bench, place):
    return as_plain_text(bench._notices.get(place, {}).get("parts", []))


def problems(plan):
    return [as_plain_text(problem["parts"]) for problem in plan["problems"]]


@pytest.fixture
def planned(until):
    def wait(bench):
        until(lambda: not bench._plan.get("pending"))
        return bench._plan

    return wait


@pytest.fixture
def bench(planned, until):
    bench = Workbench()
    assert planned(bench)["ready"]
    yield bench
    bench.close()
    until(lambda: not any(thread.name == "workbench" for thread in threading.enumerate()))


def test_the_spec_goes_both_ways_and_the_script_follows(bench, planned):
    seen = []
    bench.observe(lambda change: seen.append(change["new"].seed), "spec")
    send(bench, "type", key="seed", text=" 4321 ")
    assert bench.spec == STARTER.replace(seed=4321)
    assert seen == [4321]

    bench.spec = bench.spec.replace(strategy="fsdp")
    planned(bench)
    assert bench._form["values"]["strategy"]["text"] == "fsdp"
    assert "4321" in bench._script["text"]
    assert "fully_shard" in bench._script["text"]
    with pytest.raises(UserError, match="Did you mean 'strategy'"):
        bench.spec = {"stratgy": "ddp"}


def test_a_large_file_is_checked_in_the_background_and_any_row_can_be_shown(bench, until, monkeypatch):
    monkeypatch.setattr(client, "FIRST_SECONDS", 0)
    Path("rows.csv").write_text("text\n" + "".join(f"row {number}\n" for number in [*range(3000), 5]))
    progress = []
    bench.observe(lambda change: progress.append(change["new"]), "_checking")
    bench.spec = STARTER.replace(train="rows.csv", validation_share=0)
    until(lambda: bench._row.get("odd"))
    assert progress[0]["read"] < progress[0]["of"] == 3001 and progress[-1] == {}
    assert any("duplicate" in problem for problem in problems(bench._plan))
    assert bench._row["odd"] == [{"title": "Duplicate", "count": 1, "rows": [3000]}]
    send(bench, "show_row", index=3000)
    until(lambda: bench._row["index"] == 3000)
    assert (bench._row["place"], bench._row["tags"]) == ("rows.csv, line 3002", ["Duplicate"])
    assert bench._row["examples"][0]["spans"] == [("r", False), ("ow 5</s>", True)]


def test_mistyped_text_stays_on_screen_and_nothing_uses_the_old_value(bench):
    send(bench, "type", key="batch_size", text="many")
    send(bench, "type", key="seed", text="1")
    assert bench._form["values"]["batch_size"]["text"] == "many"

    for place, action, details in [
        ("actions", "launch", {}),
        ("actions", "export", {"path": "train.py"}),
        ("settings", "save_spec", {"path": "job.toml"}),
        ("cluster", "export_cluster", {"folder": "far"}),
        ("sweep", "sweep", {"axes": [["seed", "1, 2"]]}),
        ("fit", "fastest", {}),
    ]:
        send(bench, action, **details)
        assert "cannot be 'many'" in notice(bench, place), action
    send(bench, "edit", text="mine = 1")
    send(bench, "launch")
    assert "cannot be 'many'" in notice(bench, "actions")
    assert list(Path().iterdir()) == [] and not bench._launching
    send(bench, "type", key="batch_size", text="")
    assert "mistake" not in bench._form["values"]["batch_size"] and bench._notices == {}
    send(bench, "sweep", axes=[["seed", "1, 2"], ["epochs", ""]])
    assert "needs both a key and values" in notice(bench, "sweep") and list_runs() == []


def test_ones_own_model_or_data_resets_the_presets_settings_but_not_ones_own(bench):
    send(bench, "type", key="max_steps", text="7")
    send(bench, "type", key="learning_rate", text="2e-3")  # The starter's value, but now the user's choice.
    send(bench, "type", key="model", text="./my-model")
    assert bench.spec == Spec(model="./my-model", max_steps=7, learning_rate=2e-3, eval_every=100)
    assert ("Weights", "Random", "Pretrained") in [
        (it["title"], it["old"], it["new"]) for it in bench._notices["model"]["changes"]
    ]
    send(bench, "press", place="model", button="Undo")
    assert bench.spec == STARTER.replace(model="./my-model", max_steps=7) and bench._form["leftovers"]
    send(bench, "type", key="model", text="./another")
    assert bench.spec.model_overrides == {}
    send(bench, "type", key="model", text="gpt2")
    assert bench.spec == STARTER.replace(max_steps=7)

    send(bench, "start_from", name=next(iter(PRESETS)))
    send(bench, "type", key="train", text="sample:reviews")
    assert (bench.spec.max_steps, bench.spec.init) == (None, "random")
    assert "still the starter job's" in as_plain_text(bench._form["leftovers"]["parts"])


def test_a_spec_from_a_cell_is_left_alone_and_its_leftovers_are_named(bench):
    bench.spec = STARTER.replace(model="./my-model")
    leftovers = bench._form["leftovers"]
    assert bench.spec.init == "random" and "Weights, Config changes" in as_plain_text(leftovers["parts"])
    send(bench, "change", changes=json.loads(json.dumps(leftovers["fixes"][0]["changes"])))
    assert bench.spec == Spec(model="./my-model", max_steps=500, eval_every=100)
    assert bench._form["leftovers"] is None


def test_the_plan_follows_a_file_and_shows_its_columns_even_if_the_job_cannot_be_planned(bench, planned, until):
    Path("rows.csv").write_text("question,answer\nwhy,because\n")
    bench.spec = Spec(model="./nowhere", train="rows.csv")
    assert planned(bench)["data"]["columns"] == ["question", "answer"] and not bench._plan["ready"]
    send(bench, "view", opened=True)
    Path("rows.csv").write_text("question,reply\nwhy,because\n")
    until(lambda: bench._plan["data"]["columns"] == ["question", "reply"])


def test_an_edited_script_is_kept_and_launched(bench, planned, until):
    edited = "print('my own script')\n"
    send(bench, "edit", text=edited)
    send(bench, "type", key="seed", text="4321")
    planned(bench)
    assert (bench._script["text"], bench._script["behind"]) == (edited, True)

    send(bench, "launch")
    until(lambda: bench._monitor.get("status") == "finished")
    assert "my own script" in bench._monitor["log"]
    assert not (list_runs()[0].folder / "spec.toml").exists()
    send(bench, "discard_edits")
    assert "4321" in bench._script["text"]
    send(bench, "press", place="script", button="Undo")
    assert (bench._script["text"], bench._script["behind"]) == (edited, True)


def test_export_waits_for_the_latest_change_and_spares_an_edited_file(bench, until):
    def export_with(seed):
        send(bench, "type", key="seed", text=seed)
        send(bench, "export", path="train.py")
        return until(lambda: notice(bench, "actions"))

    export_with("1111")
    export_with("2222")
    assert "2222" in Path("train.py").read_text()
    Path("train.py").write_text("# mine")

    assert "train-2.py" in export_with("3333")
    assert Path("train.py").read_text() == "# mine"
    assert "3333" in Path("train-2.py").read_text()


def test_the_memory_bars_do_not_wait_for_the_plan_and_one_click_chooses_the_fastest_settings(bench, planned, until):
    assert [bar["title"] for bar in bench._fit["bars"]] == ["GPU", "RAM"][not detect().gpus :]
    with helper._lock:  # No plan can finish while this is held.
        send(bench, "change", changes={"gpu": "2.25GB", "compile": False, "strategy": "zero3", "batch_size": 256})
        assert bench._plan["pending"] and bench._fit["bars"][0]["over"]
    assert "does not fit" in problems(planned(bench))[0]
    assert "must_fit" not in str(problems(bench._plan))
    send(bench, "export", path="train.py")
    assert "does not fit on 1 × 2.25GB" in until(lambda: notice(bench, "actions"))
    send(bench, "export_cluster", folder="far")
    until(lambda: "does not fit" in notice(bench, "cluster"))

    send(bench, "fastest")
    until(lambda: "DDP in bf16" in notice(bench, "fit"))
    assert not notice(bench, "actions") and not notice(bench, "cluster")
    assert (bench.spec.strategy, bench.spec.batch_size) == ("ddp", 256)
    assert planned(bench)["elsewhere"] and bench._fit["fits"]


def test_the_form_is_saved_loaded_copied_as_python_and_filled_from_a_deepspeed_config(bench):
    job = bench.spec = STARTER.replace(seed=7, prompt="", test={"a": "sample:pydoc"})
    names = {}
    exec(bench._form["python"].replace("Workbench(spec)", ""), names)  # noqa: S102
    assert names["spec"] == job
    send(bench, "save_spec", path="job.toml")
    bench.spec = STARTER
    send(bench, "load_spec", path="job.toml")
    assert bench.spec == job

    Path("ds.json").write_text('{"zero_optimization": {"stage": 2, "cpu_offload": true}}')
    send(bench, "load_spec", path="ds.json")
    assert (bench.spec.strategy, bench.spec.offload, bench.spec.seed) == ("zero2", "optimizer", 7)
    told = bench._notices["settings"]
    assert [(it["title"], it["old"], it["new"]) for it in told["changes"]] == [
        ("Strategy", "Auto", "ZeRO-2"),
        ("Precision", "Auto", "fp32"),
        ("Offload", "Auto", "Optimizer"),
    ]
    assert "old name" in as_plain_text(told["remarks"])
    send(bench, "type", key="offload", text="none")
    send(bench, "press", place="settings", button="Undo")
    assert bench.spec == job.replace(offload="none")


def test_save_updates_the_loaded_file_and_asks_before_any_other(bench):
    file = Path("job.toml")
    file.write_text("# Mine.\nseed = 1  # Lucky.\n")
    send(bench, "save_spec", path="job.toml")
    assert "holds other settings" in notice(bench, "settings") and file.read_text().count("\n") == 2

    send(bench, "load_spec", path="job.toml")
    send(bench, "type", key="seed", text="2")
    send(bench, "save_spec", path="job.toml")
    assert file.read_text() == "# Mine.\nseed = 2  # Lucky.\n"

    file.write_text("seed = 3  # From an editor.\n")
    send(bench, "save_spec", path="job.toml")
    assert "has changed since" in notice(bench, "settings") and Spec.load(file).seed == 3
    send(bench, "press", place="settings", button="Update job.toml")
    assert file.read_text() == "seed = 2  # From an editor.\n"

    send(bench, "start_from", name=next(iter(PRESETS)))
    send(bench, "save_spec", path="job.toml")
    send(bench, "load_spec", path="job.toml")
    send(bench, "press", place="settings", button="Undo")
    send(bench, "save_spec", path="job.toml")
    assert "holds other settings" in notice(bench, "settings") and Spec.load(file) == Spec(seed=2)

    Path("pyproject.toml").write_text("[project]\n")
    send(bench, "save_spec", path="pyproject.toml")
    assert "is not a spec" in notice(bench, "settings") and Path("pyproject.toml").read_text() == "[project]\n"
    assert sorted(path.name for path in Path().glob("*.toml")) == ["job.toml", "pyproject.toml"]


def test_a_workbench_is_revived_with_all_that_the_user_entered(bench, planned):
    Path("job.toml").write_text("model = 'gpt2'  # Mine.\ninit = 'random'\ntokenizer = 'bytes'\n")
    send(bench, "load_spec", path="job.toml")
    send(bench, "type", key="batch_size", text="many")
    send(bench, "type", key="sync_path", text="s3://user:secret@bucket/run")
    unanswered = [{"action": "type", "key": "seed", "text": "5"}]
    stored = json.dumps({"memento": bench._memento, "edits": "mine = 1", "tab": "script", "unanswered": unanswered})
    assert "secret" not in stored
    model_id = bench.model_id
    bench.close()

    revive(model_id, stored)
    revived = _instances[model_id]
    revive(model_id, stored)
    assert revived is _instances[model_id] is not bench
    assert revived.spec == bench.spec.replace(sync_path=None, seed=5)
    assert (revived._form["values"]["batch_size"]["text"], revived._script["text"]) == ("many", "mine = 1")
    send(revived, "type", key="batch_size", text="")
    send(revived, "save_spec", path="job.toml")
    assert "# Mine." in Path("job.toml").read_text() and Spec.load("job.toml").seed == 5
    planned(revived)
    revived.close()


def test_a_classifier_is_previewed_and_trained_and_its_results_stay_with_it(bench, planned, until):
    Path("rows.csv").write_text("review,mood\n" + "<b>good</b> film,glad\nbad film,sad\nawful film,sad\n" * 10)
    bench.spec = STARTER.replace(train="rows.csv", task="classification", max_steps=2)
    data = planned(bench)["data"]
    assert (data["columns"], data["roles"]) == (["review", "mood"], ["text", "target"])
    assert dict(data["labels"]) == {"glad": 10, "sad": 20}

    Path("rows.csv").write_text(Path("rows.csv").read_text().replace("glad", "happy"))  # Launch must read it again.
    send(bench, "launch")
    until(lambda: bench._monitor.get("status") in ("finished", "failed"))
    assert bench._monitor["status"] == "finished", bench._monitor["error"]
    assert "Accuracy" in bench._monitor["evaluations"]["columns"]
    assert (bench._plots["loss"]["x"], bench._plots["validation"]["x"]) == ([1, 2], [0, 2])

    folder = bench._monitor["folder"]

    def section(name, request=None, **details):
        send(bench, "section", name=name)
        until(lambda: "about" in getattr(bench, f"_{name}"))
        if request:
            send(bench, "request", folder=folder, section=name, request=request, **details)
        until(lambda: not getattr(bench, f"_{name}").get("doing"))
        assert not bench._notices
        return getattr(bench, f"_{name}")

    send(bench, "see_results", folder=folder)
    scores = section("scores", "evaluate", file="")
    assert "too few validation rows" in scores["about"]["verdict"]
    assert scores["scored"]["rows"][0][2:4] == [change["after"] for change in scores["about"]["changes"][:2]]
    assert [each["name"] for each in section("failures")["about"]["matrix"]["classes"]] == ["happy", "sad"]
    assert "writes no text" in section("chat")["about"]["why_not"]
    assert "given twice" in section("fork", "fork", step=2, more_steps="2", settings=[["max_steps", "9"]])["error"]
    assert "Give a repository" in section("ship", "ship", to="hub", target=" ", quantize="", private=True)["error"]

    table = section("predict", "file", file="rows.csv")["table"]
    assert table["columns"] == ["review", "mood", "prediction", "loss", "probabilities"]
    assert dict(table["rows"][0][-1]["bars"]).keys() == {"happy", "sad"}
    assert len(Path("rows-predictions.csv").read_text().splitlines()) == 31

    older = Path(shutil.copytree(folder, "runs/older", ignore=shutil.ignore_patterns("validation"))).absolute()
    (asked,) = (sections["predict"] for sections in bench._visited.values())
    with next(iter(serving._locks[key] for key in serving._workers)):  # The model cannot answer while this is held.
        send(bench, "request", folder=folder, section="predict", request="text", row={"review": "late"})
        send(bench, "pick_run", folder=str(older))
        until(lambda: bench._results["folder"] == str(older))
    assert until(lambda: asked.state["table"])["rows"][0][0] == "late"
    assert "table" not in section("predict")
    about = section("scores")["about"]
    assert "does not hold its results" in about["no_comparison"] and about["others"]["rows"][0][0] == "validation"
    send(bench, "pick_run", folder=folder)
    until(lambda: bench._predict.get("table"))


def test_a_run_shows_its_phase_notes_and_failure():
    def write(*events):
        with Path("events.jsonl").open("a") as file:
            file.writelines(json.dumps(event) + "\n" for event in events)
        feed.update()
        return feed.view()

    feed = Feed(Path.cwd())
    assert write({"event": "phase", "message": "Tokenizing"})["activity"] == "Tokenizing"
    view = write(
        {"event": "note", "message": "Compiling failed."},
        {"event": "start", "total_steps": 2000, "capacity": 2**33},
        {"event": "step", "step": 1, "loss": None, "mfu": 0.4, "memory": [2**30, 2**31]},
        {"event": "end", "status": "failed", "error": "The loss is not finite."},
    )
    assert (view["activity"], view["notes"]) == ("Step 1 of 2,000", [["Compiling failed."]])
    assert (view["status"], view["error"]) == ("failed", "The loss is not finite.")
    assert [tile["value"] for tile in view["tiles"]] == ["not finite", "–", "–", "2.00"]
    assert feed.plots()["capacity"] == 8
    assert "application/vnd.jupyter.widget-view+json" in Run(".")._repr_mimebundle_()[0]


def test_a_widget_whose_cell_was_run_again_holds_no_thread(bench, until):
    Path("going").mkdir()
    Path("going/events.jsonl").write_text('{"event": "step", "step": 1, "loss": 1.0}\n')
    send(bench, "view", opened=True)
    send(bench, "open", folder="going")
    until(lambda: bench._monitor.get("status") == "running")

    send(bench, "view", opened=False)

    assert until(lambda: not any(thread.name == "workbench" for thread in threading.enumerate()))


def test_the_kernel_never_imports_torch():
    code = (
        "import sys, workbench; assert workbench.Workbench()._planning.result().script; print('torch' in sys.modules)"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "False\n"


def test_a_browser_never_gets_a_partly_built_workbench(monkeypatch):
    """Lab may ask for all widgets' states while a cell is still making one."""
    states = []
    monkeypatch.setattr(Widget, "_widget_construction_callback", lambda widget: states.append(widget.get_state()))
    Workbench().close()
    (state,) = (state for state in states if "_form" in state)
    assert state["_layout"]["sections"] and state["_form"]["values"] and state["_sweep"]["keys"]
