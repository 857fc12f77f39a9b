"""How the devices share the work.

`Trainer` is an `Engine` with an `optimizer`, and with `accumulate` (one pass), `step` (the update; returns the
gradient's norm) and `read` (a whole fp32 weight). `write_weight` sets one.
"""

from .ddp import Trainer, write_weight

__all__ = ["Trainer", "write_weight"]
