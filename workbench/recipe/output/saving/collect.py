from itertools import chain

from torch import Tensor

from ...devices.heartbeat import heartbeat
from ...devices.strategy import Trainer


def collect_weights(trainer: Trainer, *, trained_only: bool) -> dict[str, Tensor]:
    """Whole fp32 weights, gathered one at a time. Every rank takes part, and only rank 0 keeps them."""
    frozen = [name for name, weight in trainer.weights.items() if not (weight.requires_grad or trained_only)]
    weights = {}
    for name in chain(trainer.trained(), frozen):
        value = trainer.read(name)
        if trainer.fabric.is_global_zero:
            weights[name] = value.to("cpu", copy=True)
        heartbeat.set()
    return weights
