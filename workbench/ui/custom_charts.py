"""Which of a task's and a user's own metrics get a chart, and their training curves."""

from collections.abc import Mapping
from typing import Any

from ..runs.analysis.custom_metrics import custom_metrics
from ..runs.store.events import Event, step_of
from .curves import Curve

MAX_CHARTS = 12
MAX_NAMES = 200  # A script could log a new name at every step.
MAX_POINTS = 500
# The tasks' own metrics that get a chart. Any other name is its own title.
TITLES = {
    "reward_accuracy": "Share of pairs ranked right", "reward_margin": "Reward margin", "micro_f1": "Micro F1",
    "macro_f1": "Macro F1", "f1": "F1", "precision": "Precision", "recall": "Recall",
}  # fmt: skip


class CustomCharts:
    """The first MAX_CHARTS names to be logged get a chart, so that no chart moves or vanishes while a run trains."""

    def __init__(self) -> None:
        self._first_steps: dict[str, int] = {}  # In the order in which the names were first logged.
        self._training: dict[str, Curve] = {}  # Each name that has a chart, even if only validation logs it.

    def add(self, event: Event) -> None:
        if event["event"] == "start":
            self._drop_after(step_of(event) or 0)
        for name, value in custom_metrics(event).items():
            if len(self._first_steps) <= MAX_NAMES:
                self._first_steps.setdefault(name, event["step"])
            if name in self._first_steps and name not in self._training and len(self._training) < MAX_CHARTS:
                self._training[name] = Curve(MAX_POINTS)
            if name in self._training and event["event"] == "step":
                self._training[name].add(event["step"], value)

    def _drop_after(self, step: int) -> None:
        self._first_steps = {name: first for name, first in self._first_steps.items() if first <= step}
        self._training = {name: curve for name, curve in self._training.items() if name in self._first_steps}
        for curve in self._training.values():
            curve.drop_after(step)

    def view(self, validation: Mapping[str, Curve]) -> dict[str, Any]:
        """`validation` includes the built-in metrics, because a user may log one, such as accuracy, in training."""
        charts = [
            {
                "name": name,
                "title": TITLES.get(name, name),
                "training": curve.trace(),
                "validation": validation.get(name, Curve(MAX_POINTS)).trace(),
            }
            for name, curve in self._training.items()
        ]
        return {"custom": charts, "left_out": self._left_out()}

    def _left_out(self) -> str:
        names = [name for name in list(self._first_steps)[:MAX_NAMES] if name not in self._training]
        if not names:
            return ""
        listed = ", ".join(names) + " and others" * (len(self._first_steps) > MAX_NAMES)
        return (
            f"Only the first {MAX_CHARTS} custom metrics get a chart. These were left out, and are in run.metrics: "
            f"{listed}."
        )
