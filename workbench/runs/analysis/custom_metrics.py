"""The metrics that a user has added to a script, with `run.log(name=value)` or to what `evaluate` returns.

The metrics of preferences, label sets and tags count among them, and so get a chart and a column too. Nothing in the
events tells a tagger's `precision` from one that a user has added to a classifier.
"""

from ..store.event_keys import EVAL_KEYS, STEP_KEYS
from ..store.events import Event, number

BUILT_IN_EVAL_KEYS = EVAL_KEYS | {
    "loss", "accuracy", "f1", "roc_auc", "rmse", "pearson", "spearman", "perplexity", "bleu", "chrf"
}  # fmt: skip


def custom_metrics(event: Event) -> dict[str, float | None]:
    """Those of a training step or a validation. The value is None where the script's was not finite."""
    if event["event"] == "step":
        built_in = STEP_KEYS
    elif event["event"] == "eval" and event.get("split") == "validation":
        built_in = BUILT_IN_EVAL_KEYS - {"f1"} if {"precision", "recall"} <= event.keys() else BUILT_IN_EVAL_KEYS
    else:
        return {}
    return {
        name: number(value)
        for name, value in event.items()
        if name not in built_in and (value is None or type(value) in (int, float))
    }
