from torch import Tensor

from ...devices.strategy import Trainer


def collect_weights(trainer: Trainer, *, trained_only: bool) -> dict[str, Tensor]:
    """Whole fp32 weights, gathered one at a time. Every rank takes part, and only rank 0 keeps them."""
    weights = {}
    for name, weight in trainer.weights.items():
        if weight.requires_grad or not trained_only:
            value = trainer.read(name)
            if trainer.fabric.is_global_zero:
                weights[name] = value.to("cpu", copy=True)
    return weights
