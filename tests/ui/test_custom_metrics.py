"""Metrics that a user has added to the script, as the monitor's charts and `run.metrics` get them."""

import json
from pathlib import Path

import pytest

from workbench import Run
from workbench.extension.monitors import monitor_of
from workbench.runs.store.events import EventReader
from workbench.ui.custom_charts import MAX_CHARTS, MAX_NAMES
from workbench.ui.feed import Feed

BUILT_IN = {"loss": 1.0, "grad_norm": 2.0, "mfu": None, "memory": [9], "forward_seconds": 0.1, "utilization": None}
NO_POINTS = {"x": [], "y": []}


def start(step=0):
    return {"event": "start", "step": step, "precision": "bf16", "compiled": True}


def step(number, **metrics):
    return {"event": "step", "step": number, **BUILT_IN, **metrics}


def evaluation(number, split="validation", **metrics):
    return {"event": "eval", "step": number, "split": split, "rows": 4, "loss": 1.0, **metrics}


def write(*events):
    with Path("events.jsonl").open("a") as file:
        file.writelines(json.dumps(event) + "\n" for event in events)


def charts_of(feed):
    return {chart["name"]: (chart["training"], chart["validation"]) for chart in feed.update().plots()["custom"]}


@pytest.fixture
def feed():
    return Feed(Path.cwd())


def test_each_custom_metric_gets_one_chart_with_its_training_and_validation_curves(feed):
    write(start(), step(1), evaluation(1, f1=0.5))
    assert charts_of(feed) == {}

    write(
        step(2, entropy=3.0, accuracy=0.25, diverged=None, label="text", flag=True, sizes=[1]),
        step(3, entropy=None),
        step(4, entropy=2, load_seconds=0.5),
        evaluation(4, entropy=2.5, accuracy=0.75, f1=0.6, exact_match=0.1),
        evaluation(4, "test", entropy=9.0, only_in_test=1.0),
    )

    assert charts_of(feed) == {
        "entropy": ({"x": [2, 4], "y": [3, 2]}, {"x": [4], "y": [2.5]}),
        "accuracy": ({"x": [2], "y": [0.25]}, {"x": [4], "y": [0.75]}),
        "diverged": (NO_POINTS, NO_POINTS),
        "load_seconds": ({"x": [4], "y": [0.5]}, NO_POINTS),
        "exact_match": (NO_POINTS, {"x": [4], "y": [0.1]}),
    }
    assert monitor_of(str(Path.cwd())).exchange(None)["traits"]["_plots"] == feed.plots()


# The name `precision` is also a text in the start event, which sends run.metrics down its slower path.
@pytest.mark.parametrize("name", ["entropy", "precision"])
def test_a_resume_discards_later_points_and_metrics_from_the_charts_and_the_table(feed, name):
    write(start(), step(1, **{name: 1.0}), step(2), evaluation(2, f1=0.1, **{name: 2.0}))
    write(step(3, late=1.0, **{name: 9.0}), evaluation(3, later=1.0, **{name: 9.0}))
    assert list(charts_of(feed)) == [name, "late", "later"]

    write(start(2), step(3, **{name: 3.0}))

    assert charts_of(feed) == {name: ({"x": [1, 3], "y": [1, 3]}, {"x": [2], "y": [2]})}
    table = Run(".").metrics.select_dtypes("number").drop(columns=list(BUILT_IN), errors="ignore")
    assert table.dropna(axis="columns", how="all").fillna(0).to_dict("list") == {
        "step": [1, 2, 3],
        name: [1, 0, 3],
        f"validation {name}": [0, 2, 0],
    }


def test_the_number_of_charts_is_limited_and_the_other_names_are_listed(feed):
    names = [f"layer_{index}" for index in range(MAX_CHARTS + 2)]
    write(start(), step(1, **dict.fromkeys(names[:MAX_CHARTS], 1.0)))
    assert feed.update().plots()["left_out"] == ""

    write(step(2, **dict.fromkeys(reversed(names), 1.0)))
    assert list(charts_of(feed)) == names[:MAX_CHARTS]
    assert feed.plots()["left_out"].endswith(f": {names[-1]}, {names[-2]}.")
    assert set(names) <= set(Run(".").metrics)

    write(*(step(number, **{f"new_{number}": 1.0}) for number in range(3, 3 * MAX_NAMES)))
    note = feed.update().plots()["left_out"]
    assert note.endswith(" and others.") and note.count("new_") < MAX_NAMES


def test_skimming_a_long_backlog_keeps_rare_metrics_and_spikes(feed):
    history = [step(number) for number in range(1, 40_001)]
    for event in history[20_000:]:
        event["dense"] = 1.0
    history[30_123]["dense"], history[31_234]["dense"] = 50.0, -2e-05
    rare, rare_steps = 'a "rare" größe', [777, 12_345, 25_001]
    for number in rare_steps:
        history[number - 1][rare] = 0.5
    write(start(), *history)

    charts = charts_of(feed)

    assert sum(1 for _ in EventReader(Path("events.jsonl"), skim=True).read()) < 10_000
    assert charts[rare][0]["x"] == rare_steps
    dense = dict(zip(*charts["dense"][0].values(), strict=True))
    assert (min(dense), dense[30_124], dense[31_235]) == (20_001, 50, -2e-05)
