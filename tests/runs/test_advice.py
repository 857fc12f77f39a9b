"""The one change that would help a run most."""

from pathlib import Path

import pytest

from workbench.runs.pace import Choices, measure_pace
from workbench.runs.progress import Progress

EXAMPLES = Path(__file__).parents[2] / "docs" / "examples"
TUNED = {"forward_seconds": 0.3, "backward_seconds": 0.6, "optimizer_seconds": 0.05, "mfu": 0.45, "memory": [70]}


def pace_of(changes, choices, steps=3):
    progress = Progress()
    progress.add({"event": "start", "capacity": 80, "passes": 4})
    progress.add({"event": "step", "step": 1, "forward_seconds": 100.0})
    for step in range(2, steps + 1):
        progress.add({"event": "step", "step": step, **TUNED, **changes})
    return measure_pace(progress, choices)


@pytest.mark.parametrize(
    ("changes", "choices", "words"),
    [
        ({"optimizer_seconds": 9, "padding": 0.6}, Choices(offload="all"), "offloaded update takes 91%"),
        ({"padding": 0.6}, Choices(), "60% of the tokens are padding"),
        ({"communication_seconds": 1}, Choices(), "fewer devices"),
        ({"data_seconds": 1}, Choices(), "Reading the rows"),
        ({}, Choices(precision="fp32", compiled=False), "Use bf16"),
        ({}, Choices(compiled=False), "not compiled"),
        ({"memory": [20]}, Choices(recomputes=True), "only 25% of the GPU's memory"),
        ({"memory": [20], "mfu": 0.05}, Choices(), "Raise micro_batch_size"),
    ],
)
def test_the_largest_saving_is_named(changes, choices, words):
    assert words in pace_of(changes, choices).advice


def test_a_tuned_run_is_told_nothing_and_its_first_step_does_not_count():
    pace = pace_of({"padding": "much", "data_seconds": None}, Choices(recomputes=True), steps=2)
    assert (pace.advice, pace.seconds["forward"], pace.padding) == ("", 0.3, None)
    assert pace_of({}, Choices(), steps=1) is None


def test_the_choices_are_read_from_the_runs_script(tmp_path):
    assert Choices.of(tmp_path) == Choices()
    (tmp_path / "train.py").write_text((EXAMPLES / "sentiment_zero3.py").read_text())
    assert Choices.of(tmp_path) == Choices("bf16", "all", compiled=True, recomputes=False)


@pytest.mark.parametrize(("allowed", "left"), [(None, 980), (180, 160), (5, 0)])
def test_the_time_left_heeds_the_time_limit(allowed, left):
    progress = Progress()
    progress.add({"event": "start", "time": 1000, "step": 0, "total_steps": 100, "seconds_allowed": allowed})
    for step in (1, 2):
        progress.add({"event": "step", "time": 1000 + 10 * step, "step": step})
    assert progress.seconds_left == left
