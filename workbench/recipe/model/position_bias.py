"""Optional: T5's position bias, laid out for fused attention."""

from functools import partial

import torch
from torch import Tensor

from ..kinds import Model


def look_up_bias(table: Model, buckets: Tensor) -> Tensor:
    """As a product. A lookup's gradient adds a million numbers into each of a few places, one at a time."""
    chosen = buckets.flatten() == torch.arange(table.num_embeddings, device=buckets.device)[:, None]
    return (table.weight.T @ chosen.to(table.weight.dtype)).unflatten(1, buckets.shape).movedim(0, -1)


def lay_out_position_bias(model: Model) -> None:
    """It comes with the heads innermost, which fused kernels refuse. Attention would then hold all scores in fp32."""
    for name, module in model.named_modules():
        if name.endswith(".relative_attention_bias"):
            module.forward = partial(look_up_bias, module)
        elif hasattr(module, "has_relative_attention_bias"):
            module.gradient_checkpointing = False  # Here it only makes cross-attention's zero bias want a gradient.
