"""Changes to the model's layers that affect speed and memory, but not the result."""

import re
from functools import partial

import torch
from torch import Tensor, nn

from ..choices import chosen
from ..common import BLOCK, Model

# Matches the classes of layers that carry a state along the text, and so compare no pairs of tokens.
RECURRENT = "Mamba|BambaMixer|H1Mixer|Delta|(?<!Kimi)LinearAttention|Lightning|Rwkv|Rglru|LSTM"


def find_blocks(model: Model) -> dict[str, nn.Module]:
    return {name: module for name, module in model.named_modules() if re.fullmatch(BLOCK, name)}


def attends(block: nn.Module) -> bool:
    """Whether it compares each pair of tokens, unlike a state-space, convolutional or linear attention block."""
    kinds = {type(module).__name__ for module in block.modules()}
    return any("Attention" in kind and not re.search(RECURRENT, kind) for kind in kinds)


def cast_position_tables(model: Model, dtype: torch.dtype) -> None:
    """Fixed tables, such as M2M100's, are added to the activations. Rotary angles and the logits' bias stay in fp32."""
    for name, buffer in model.named_buffers():
        if buffer.is_floating_point() and buffer.ndim > 1 and not re.search("rotary|logits_bias", name):
            buffer.data = buffer.data.to(dtype)


def look_up_bias(table: Model, buckets: Tensor) -> Tensor:
    """A lookup as a matrix product. A lookup's own gradient adds a million numbers into a few places, one at a time."""
    one_hot = buckets.flatten() == torch.arange(table.num_embeddings, device=buckets.device)[:, None]
    return (table.weight.T @ one_hot.to(table.weight.dtype)).unflatten(1, buckets.shape).movedim(0, -1)


def lay_out_position_bias(model: Model) -> None:
    """T5's has the heads innermost, which fused attention refuses. Attention would then hold all its scores in fp32."""
    for name, module in model.named_modules():
        if name.endswith(".relative_attention_bias"):
            module.forward = partial(look_up_bias, module)
        elif hasattr(module, "has_relative_attention_bias"):
            module.gradient_checkpointing = False  # Here it only makes cross-attention's zero bias want a gradient.
    if chosen.trains_biases and not chosen.trains_norms and not chosen.adapter:
        # On a GPU, fused attention fails in the backward pass when the bias alone needs a gradient.
        model.enable_input_require_grads()


def keep_quantized_layout(model: Model) -> None:
    """On some CPUs bitsandbytes repacks its weights for good at the first evaluation, after which none can train."""
    for module in model.modules():
        if hasattr(module, "support_avx512bf16_for_cpu"):
            module.support_avx512bf16_for_cpu = False
