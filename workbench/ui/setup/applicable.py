"""The settings that only some tasks use, which the form hides from the others."""

from collections.abc import Callable
from typing import get_args

from ...spec import Auto, Metric, TaskName
from ...tasks import TASKS
from ...tasks.task import Task

APPLIES: dict[str, Callable[[Task], bool]] = {
    "rejected": lambda task: task.takes_pairs,
    "dpo_beta": lambda task: task.takes_pairs,
    "class_weights": lambda task: task.balanced_weights is not None,
    "sample_answers": lambda task: task.writes_text,
    "pooling": lambda task: task.pools,
    "label_columns": lambda task: "label_sets" in task.layouts,
    "label_separator": lambda task: "label_sets" in task.layouts,
    "label_names": lambda task: not {"label_sets", "tags"}.isdisjoint(task.layouts),
}


def unused_by(name: TaskName | Auto) -> dict[str, list[str]]:
    """The keys and the metrics to hide."""
    if name == "auto":
        return {"keys": list(APPLIES), "metrics": []}
    task = TASKS[name]
    return {
        "keys": [key for key, applies in APPLIES.items() if not applies(task)],
        "metrics": [metric for metric in get_args(Metric) if metric not in ("loss", *task.metrics)],
    }
