import csv
import json
from pathlib import Path

import numpy
import pytest

from workbench import Spec, list_runs, sweep
from workbench.errors import UserError
from workbench.presets import STARTER
from workbench.runs.analysis.comparison import Comparison
from workbench.runs.analysis.summary import summarize_all
from workbench.runs.launch.control import delete
from workbench.runs.store.record import Record
from workbench.runs.sweeps.grid import expand, parse_grid

TINY = STARTER.replace(max_steps=2, max_rows=300, batch_size=4)


@pytest.mark.parametrize(
    ("axis", "values"),
    [
        ("learning_rate=1e-4, 3e-4", [1e-4, 3e-4]),
        ("prompt=,paraphrase:", ["", "paraphrase:"]),
        ("""prompt="", "a, b", it's {text}, 7""", ["", "a, b", "it's {text}", "7"]),
        ('text=["a", "b]"],c', [["a", "b]"], ["c"]]),
        ("max_steps=none,5", [None, 5]),
        ("model_overrides.n_layer=1,2", [1, 2]),
    ],
)
def test_typed_values_are_read_as_their_key_takes_them(axis, values):
    assert parse_grid([axis]) == {axis.partition("=")[0]: values}


def test_a_grid_expands_to_every_combination_and_keeps_a_tables_other_entries():
    tunings = ["lora_norm", "lora_bias", "bit_fit", "norm_fit"]
    grid = {"tuning": tunings, "lr_decay": [0.9, 1.0], "pooling": ["mean", "cls"], "prompt": ["", "paraphrase:"]}
    assert len(expand(Spec(), grid)) == 32
    specs = expand(STARTER, {"model_overrides.n_layer": numpy.arange(1, 3), "seed": [0, 0]})
    assert [spec.model_overrides for spec in specs] == [STARTER.model_overrides | {"n_layer": n} for n in (1, 2)]


@pytest.mark.parametrize(
    ("grid", "message"),
    [
        ({}, "The grid is empty"),
        ({"tuning": "lora"}, "Give a list"),
        ({"sede": [1]}, "Did you mean 'seed'"),
        ({"seed": range(30), "epochs": range(1, 30)}, "870 runs"),
        ({"train": ["nothing.csv", "nor-this.csv"]}, "nothing.csv"),
    ],
)
def test_a_sweep_that_cannot_work_leaves_nothing(grid, message):
    with pytest.raises(UserError, match=message):
        sweep(TINY, grid)
    assert list(Path("runs").glob("*")) == []


def test_a_sweep_runs_in_order_is_stopped_and_resumed_and_continues_past_failures(workbench):
    Path("gone.txt").write_text("Some text that is deleted before its run starts.\n" * 300)
    runs = sweep(TINY.replace(sync_path="synced"), {"train": ["gone.txt", "missing.txt", TINY.train]})
    assert [run.status for run in runs] == ["running", "failed", "queued"]
    assert "missing.txt" in repr(runs[1])

    runs.stop()
    assert repr(runs) == "<Sweep sweep-1: 1 failed, 2 stopped>"
    Path("gone.txt").unlink()
    resumed = workbench("resume", "sweep-1")

    assert resumed.returncode == 1
    assert "sweep-1: 2 failed, 1 finished" in resumed.stdout, resumed.stdout + resumed.stderr
    table = runs.table
    assert list(table.columns[:6]) == ["run", "status", "step", "train", "loss", "validation loss"]
    assert table.status.tolist() == ["failed", "failed", "finished"]
    first, _, last = ((run.folder / "events.jsonl").read_text().splitlines() for run in runs)
    assert json.loads(first[-1])["time"] < json.loads(last[1])["time"]
    assert Path("synced/sweep-1.3/model/config.json").exists()


def ended_run(name, **settings):
    folder = Path("runs", name)
    folder.mkdir(parents=True)
    Record(created=len(list(Path("runs").iterdir())), settings=settings).write(folder)
    history = [{"event": "step", "step": 1, "loss": -0.5}, {"event": "end", "status": "finished"}]
    (folder / "events.jsonl").write_text("".join(json.dumps(event) + "\n" for event in history))
    return folder.resolve()


def test_the_csv_has_the_settings_that_differ_and_no_formula():
    ended_run("@a", prompt="=1+1", seed=3, model_overrides={"n_layer": 1, "n_head": 2})
    ended_run("b", seed=3, model_overrides={"n_layer": 2, "n_head": 2})
    ended_run("edited")

    Comparison.of(summarize_all()).write_csv(Path("runs.csv"))

    assert list(csv.reader(Path("runs.csv").read_text().splitlines())) == [
        ["run", "status", "step", "model_overrides.n_layer", "prompt", "loss"],
        ["edited", "finished", "1", "", "", "-0.5"],
        ["b", "finished", "1", "2", "", "-0.5"],
        ["'@a", "finished", "1", "1", "'=1+1", "-0.5"],
    ]


def test_deleting_takes_only_an_ended_run_of_the_runs_folder():
    outside = ended_run("moved").rename("elsewhere").resolve()
    with pytest.raises(UserError, match="is not in"):
        delete(outside)
    Path("runs/link").symlink_to(outside)
    going = ended_run("going")
    (going / "events.jsonl").write_text("")
    with pytest.raises(UserError, match="Stop it first"):
        delete(going)

    delete(outside)
    delete(ended_run("done"))

    assert [run.folder for run in list_runs()] == [going]
    assert (outside / "run.json").exists()
