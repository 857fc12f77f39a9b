"""How the devices share the work. Each strategy's module has a class `Strategy`, which completes `TrainingEngine`.

The assembler takes the job's own module in place of the one named here.
"""

from .ddp import Strategy

__all__ = ["Strategy"]
