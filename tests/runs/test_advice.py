"""The advice on the one change that would speed up a run most, and the estimate of the time left."""

import pytest

from workbench.runs.analysis.pace import measure_pace
from workbench.runs.store.progress import Progress
from workbench.runs.store.script_config import config_of_run

TUNED_START = {"precision": "bf16", "offload": "none", "compiled": True, "activation_checkpointing": 0.0}
TUNED_STEP = {"forward_seconds": 0.3, "backward_seconds": 0.6, "optimizer_seconds": 0.05, "mfu": 0.45, "memory": [70]}


def pace_of(step_changes, start, config=None, steps=3):
    progress = Progress()
    progress.add({"event": "start", "capacity": 80, "passes": 4, **start})
    progress.add({"event": "step", "step": 1, "forward_seconds": 100.0})
    for step in range(2, steps + 1):
        progress.add({"event": "step", "step": step, **TUNED_STEP, **step_changes})
    return measure_pace(progress, config or {})


@pytest.mark.parametrize(
    ("step", "start", "words"),
    [
        ({"optimizer_seconds": 9, "padding": 0.6}, {"offload": "all"}, "offloaded optimizer update takes 91%"),
        ({"padding": 0.6}, {}, "60% of the tokens are padding"),
        ({"communication_seconds": 1}, {}, "fewer devices"),
        ({"data_seconds": 1}, {}, "Loading the data"),
        ({}, {"precision": "fp32", "compiled": False}, "Use mixed precision"),
        ({}, {"compiled": False}, "not compiled"),
        ({"memory": [20]}, {"activation_checkpointing": 0.5}, "Turn activation_checkpointing off"),
        ({"memory": [20], "mfu": 0.05}, {}, "only 25% of the GPU's memory is in use. Raise micro_batch_size"),
    ],
)
def test_the_change_with_the_largest_saving_is_suggested(step, start, words):
    assert words in pace_of(step, TUNED_START | start).advice


def test_a_tuned_run_gets_no_advice_and_its_first_step_does_not_count():
    start = TUNED_START | {"activation_checkpointing": 1.0}
    pace = pace_of({"padding": "much", "data_seconds": None}, start, steps=2)
    assert (pace.advice, pace.seconds["forward"], pace.padding) == ("", 0.3, None)
    assert pace_of({}, TUNED_START, steps=1) is None


def test_compiling_is_not_suggested_under_zero3_which_never_compiles_the_layers():
    assert pace_of({}, TUNED_START | {"compiled": False}, {"strategy": "zero3"}).advice == ""


@pytest.mark.parametrize(
    ("field", "step", "words"),
    [
        ('precision: str = "fp32"', {}, "Use mixed precision"),
        ('offload: str = "all"', {"optimizer_seconds": 9}, "Offload less"),
        ("recomputed_share: float = 1.0", {"memory": [20]}, "Turn activation_checkpointing off"),
    ],
)
def test_config_is_used_only_if_the_start_event_lacks_the_settings(tmp_path, field, step, words):
    (tmp_path / "train.py").write_text(f"class Config:\n    {field}\n")
    assert words in pace_of(step, {}, config_of_run(tmp_path)).advice
    assert words not in pace_of(step, TUNED_START, config_of_run(tmp_path)).advice


@pytest.mark.parametrize("script", ["model.gradient_checkpointing_enable()", "def broken(:"])
def test_settings_that_neither_the_event_nor_config_gives_lead_to_no_advice(tmp_path, script):
    (tmp_path / "train.py").write_text(script)
    assert pace_of({"memory": [20]}, {}, config_of_run(tmp_path)).advice == ""


@pytest.mark.parametrize(("allowed", "left"), [(None, 980), (180, 160), (5, 0)])
def test_the_time_left_respects_the_time_limit(allowed, left):
    progress = Progress()
    progress.add({"event": "start", "time": 1000, "step": 0, "total_steps": 100, "seconds_allowed": allowed})
    for step in (1, 2):
        progress.add({"event": "step", "time": 1000 + 10 * step, "step": step})
    assert progress.seconds_left == left
