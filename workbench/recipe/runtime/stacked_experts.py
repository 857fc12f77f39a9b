"""The experts of a mixture-of-experts model, which transformers stacks into 3-D weights."""

import torch

from ..common import Model
from .sizes import NF4_BLOCK

MOST_DEQUANTIZED = 2**29  # In 16 bits, 1 GiB.


def expert_shapes(layer: Model) -> dict[str, torch.Size]:
    """A layer's stacked weights, if it has the layout that transformers' own implementations of experts share."""
    shapes = {name: weight.shape for name, weight in layer.named_parameters(recurse=False) if weight.ndim == 3}
    packed = {name: state.shape for name, state in getattr(layer, "quant_states", {}).items()}
    return shapes | packed if hasattr(layer, "has_gate") else {}


def dequantized_at_once(count: int, size: int) -> int:
    """How many experts of a stack are dequantized together. Those that share a scale cannot be parted."""
    return count if size % NF4_BLOCK else min(count, max(1, MOST_DEQUANTIZED // size))
