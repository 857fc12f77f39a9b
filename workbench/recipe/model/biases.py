"""Optional: the biases train."""

from torch import nn

from ..kinds import Model


def find_biases(model: Model) -> list[nn.Parameter]:
    """T5's only bias is its table of relative positions."""
    return [weight for name, weight in model.named_parameters() if "bias" in name]
