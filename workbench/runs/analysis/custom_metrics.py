"""The metrics that a user has added to a script, with `run.log(name=value)` or to what `evaluate` returns."""

from typing import get_args

from ...spec import Metric
from ..store.event_keys import EVAL_KEYS, STEP_KEYS
from ..store.events import Event, number

BUILT_IN_EVAL_KEYS = EVAL_KEYS | set(get_args(Metric))


def custom_metrics(event: Event) -> dict[str, float | None]:
    """Those of a training step or a validation. The value is None where the script's was not finite."""
    if event["event"] == "step":
        built_in = STEP_KEYS
    elif event["event"] == "eval" and event.get("split") == "validation":
        built_in = BUILT_IN_EVAL_KEYS
    else:
        return {}
    return {
        name: number(value)
        for name, value in event.items()
        if name not in built_in and (value is None or type(value) in (int, float))
    }
