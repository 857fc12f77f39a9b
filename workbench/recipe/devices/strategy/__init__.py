"""How the devices share the work.

`Trainer` is an `Engine` with an `optimizer`, and with `accumulate` (one pass), `step` (the update; returns the
gradient's norm) and `read` (a whole fp32 weight, or one of its moments). `write_weight` sets one. Both are used
while going through `trained()`, which brings each weight's state within reach.
"""

from .ddp import Trainer, write_weight

__all__ = ["Trainer", "write_weight"]
