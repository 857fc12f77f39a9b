"""How the devices share the work.

`build_strategy` gives Fabric's strategy. `Trainer` is an `Engine` with an `optimizer`, and with `accumulate` (one
pass), `step` (the update; returns the gradient's norm) and `read` (a whole fp32 weight). `write_weight` sets one.
"""

from .ddp import Trainer, build_strategy, write_weight

__all__ = ["Trainer", "build_strategy", "write_weight"]
