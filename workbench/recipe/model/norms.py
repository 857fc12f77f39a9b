"""Optional: the norms train."""

from torch import nn

from ..kinds import Model


def find_norms(model: Model) -> list[nn.Parameter]:
    """By class name, since T5's and Llama's RMS norms are no nn.LayerNorm."""
    return [weight for module in model.modules() if "Norm" in type(module).__name__ for weight in module.parameters()]
