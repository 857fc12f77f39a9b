"""The keys that a generated script writes into its events by itself, as opposed to a user's custom metrics."""

# Each has a key `<part>_seconds` in a `step` event.
TIMED_PARTS = ("data", "forward", "backward", "communication", "optimizer")
STEP_KEYS = frozenset({
    "event", "time", "step", "loss", "grad_norm", "learning_rate", "tokens_per_second", "tflops", "mfu", "memory",
    "seconds", "padding", "utilization", *(f"{part}_seconds" for part in TIMED_PARTS),
})  # fmt: skip
# Every other key of an `eval` event is a metric.
EVAL_KEYS = frozenset({"event", "time", "step", "split", "rows"})
