"""Everything that an earlier release wrote must still open, resume, predict and run.

Each folder beside this file was recorded with one release, and is never changed. make_release.py says how to add one.
These tests use only the public API, as the users of those releases do, but for the forks, which share one launch.
"""

import json
import shutil
import socket
import subprocess
import sys
from pathlib import Path

import ipywidgets
import pytest
from IPython.core.formatters import DisplayFormatter
from releases.placeholders import replace_in
from support.forks import forked, train, validation_losses
from support.jobs import Result, values

from workbench import Run, Spec, export, launch, list_runs, plan

pytestmark = pytest.mark.slow

RELEASES = Path(__file__).parent
EXPECTED = {path.parent.name: json.loads(path.read_text()) for path in sorted(RELEASES.glob("*/expected.json"))}
OLDEST = "7cc1126"
TIMEOUT = 900


def marks_of(release, is_costly):
    """CI has the time to train from one release's files, and takes those that are furthest from today's."""
    return [pytest.mark.thorough] * (is_costly and release != OLDEST)


def stored_runs(condition=lambda recorded: True, is_costly=False):
    runs = [
        pytest.param(release, name, marks=marks_of(release, is_costly))
        for release in EXPECTED
        for name, run in EXPECTED[release]["runs"].items()
        if condition(run)
    ]
    return pytest.mark.parametrize(("release", "name"), runs)


def releases(is_costly=False):
    return pytest.mark.parametrize("release", [pytest.param(it, marks=marks_of(it, is_costly)) for it in EXPECTED])


every_release = releases(is_costly=True)
every_stopped_run = stored_runs(lambda recorded: recorded["status"] == "stopped", is_costly=True)


@pytest.fixture(autouse=True)
def copy_of_the_release(release, tmp_path, monkeypatch):
    """Fills the test's folder with the release's files, as if they had been made there."""
    shutil.copytree(RELEASES / release, tmp_path, dirs_exist_ok=True)
    placeholders = {"@FOLDER@": str(tmp_path), "@ENVIRONMENT@": sys.prefix, "@HOST@": socket.gethostname()}
    for path in filter(Path.is_file, tmp_path.rglob("*")):
        replace_in(path, placeholders)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("WORKBENCH_RUNS", str(tmp_path / "runs"))


def python(*arguments):
    done = subprocess.run([sys.executable, *arguments], capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def assert_finished_like_the_recorded_job(run, release, from_step):
    assert run.status == "finished", repr(run)
    events = [json.loads(line) for line in (run.folder / "events.jsonl").read_text().splitlines()]
    # A run that ignored its checkpoint and started again would have the same losses.
    assert [event["step"] for event in events if event["event"] == "start"][-1] == from_step
    assert run.metrics["loss"].tolist() == pytest.approx(EXPECTED[release]["job_losses"], abs=1e-4)


def nested_values(value):
    yield value
    for item in value.values() if isinstance(value, dict) else value if isinstance(value, list) else ():
        yield from nested_values(item)


@releases()
def test_the_runs_are_listed_with_their_status(release):
    statuses = {name: run["status"] for name, run in EXPECTED[release]["runs"].items()}
    assert {run.folder.name: run.status for run in list_runs()} == statuses
    lines = python("-m", "workbench", "ls").splitlines()
    for name, status in statuses.items():
        assert any({name, status} <= set(line.split()) for line in lines), lines


@stored_runs()
def test_a_run_opens_with_its_metrics_and_its_spec(release, name):
    run, losses = Run(name), EXPECTED[release]["runs"][name]["losses"]
    assert run.metrics["step"].tolist() == list(range(1, len(losses) + 1))
    assert run.metrics["loss"].tolist() == pytest.approx(losses)
    assert Path(Spec.load(run.folder / "spec.toml").train).is_file()


@stored_runs()
def test_the_monitor_of_a_run_is_sent_its_status_and_its_losses(release, name, until):
    """The names in the widget's state are private, so this looks for the values anywhere in it."""
    recorded = EXPECTED[release]["runs"][name]
    shown, _ = DisplayFormatter().format(Run(name))
    widget_id = shown["application/vnd.jupyter.widget-view+json"]["model_id"]

    def sent_to_the_browser():
        return list(nested_values(ipywidgets.Widget.get_manager_state()["state"][widget_id]))

    until(lambda: pytest.approx(recorded["losses"], rel=1e-3) in sent_to_the_browser(), timeout=60)
    assert name in sent_to_the_browser() and recorded["status"] in sent_to_the_browser()


@stored_runs(lambda recorded: "predictions" in recorded, is_costly=True)
def test_a_saved_model_predicts_what_it_did(release, name):
    recorded = EXPECTED[release]["runs"][name]
    predictions = Run(name).predict(recorded["inputs"])
    for column, expected in recorded["predictions"].items():
        assert predictions[column].tolist() == pytest.approx(expected, abs=1e-3)
    run, spec = Run(name), Spec.load(Run(name).folder / "spec.toml")
    assert len(run.rows(1)) == spec.batch_size
    events = map(json.loads, (run.folder / "events.jsonl").read_text().splitlines())
    if validations := [event for event in events if event.get("split") == "validation"]:
        assert run.evaluate()["loss"] == pytest.approx(validations[-1]["loss"], abs=1e-4)
    else:
        assert run.evaluate(spec.train)["rows"] > 0


@every_stopped_run
def test_a_stopped_run_resumes_with_its_own_script(release, name):
    run = Run(name)
    script, stopped_at = (run.folder / "train.py").read_text(), len(run.metrics)
    assert_finished_like_the_recorded_job(run.resume().wait(TIMEOUT), release, stopped_at)
    assert (run.folder / "train.py").read_text() == script


@every_stopped_run
def test_a_newly_exported_script_resumes_from_the_stored_checkpoint(release, name):
    run = Run(name)
    stopped_at = len(run.metrics)
    export(Spec.load("job.toml"), "train.py")
    python("train.py", "--out", str(run.folder), "--resume")
    assert_finished_like_the_recorded_job(run, release, stopped_at)


@every_release
def test_a_saved_spec_plans_and_trains_to_the_same_losses(release):
    spec = Spec.load("job.toml")
    assert plan(spec).fits
    assert_finished_like_the_recorded_job(launch(spec).wait(TIMEOUT), release, from_step=0)


@every_release
def test_a_program_written_for_the_release_runs(release):
    """A table may gain columns after those that it had, so the program's header is compared as far as it went."""
    program = Path("program.py")
    program.write_text(
        program.read_text().replace("(header, len(rows)) ==", '(header.partition(",probability_")[0], len(rows)) ==')
    )
    assert "The program ran to its end." in python("program.py")


@every_release
def test_a_checkpoint_an_adapter_and_a_script_of_the_release_are_forked(release, tmp_path):
    stopped, classifier = (Result(Path("runs", name).absolute()) for name in ("stopped", "classifier"))
    planned_anew = forked(stopped, tmp_path / "planned-anew")
    done = len(EXPECTED[release]["runs"]["classifier"]["losses"])
    from_adapter = forked(classifier, tmp_path / "from-adapter", max_steps=done + 1)
    (stopped.folder / "spec.toml").unlink()  # It is then a run that was launched from a script.
    own_script = forked(stopped, tmp_path / "own-script", max_steps=9, learning_rate=1e-3, schedule="constant")
    train(planned_anew, from_adapter, own_script)

    losses = EXPECTED[release]["job_losses"]
    assert planned_anew.series("loss") == pytest.approx(losses[7:], abs=1e-4)
    assert "not the model that keep_best kept" in planned_anew.notes
    assert not any("not the parent's" in note for note in values(planned_anew, "note", "message"))
    assert from_adapter.series("step") == [done + 1] and "optimizer state is not kept" in from_adapter.notes
    assert validation_losses(from_adapter)[done] == pytest.approx(validation_losses(classifier)[done], abs=1e-4)
    assert own_script.series("learning_rate") == [1e-3, 1e-3]
    assert own_script.series("loss")[0] == pytest.approx(losses[7], abs=1e-4)
