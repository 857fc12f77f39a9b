"""Makes CPU tensors take the kernels that a GPU would choose, where those keep other things for the backward pass."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from unittest.mock import patch

import torch
from torch import Tensor
from torch.nn import functional

aten = torch.ops.aten


@contextmanager
def gpu_kernels(has_flash: bool, packed: bool) -> Iterator[None]:
    attention = partial(_attention, has_flash, packed)
    with patch.multiple(functional, scaled_dot_product_attention=attention, dropout=_dropout):
        yield


def _dropout(input: Tensor, p: float = 0.5, training: bool = True, inplace: bool = False) -> Tensor:
    """A GPU keeps a mask of one byte a number, and a CPU one of floats."""
    return torch.native_dropout(input, p, True)[0] if training and p else input


def _flash_scratch(share_of_key_heads: float, gradient: Tensor) -> None:
    """Beside its three results the backward kernel sums one in fp32, and makes two of them for every query head."""
    heads = gradient.size(1) * (3 + 2 * share_of_key_heads + 2 * (share_of_key_heads < 1))
    gradient.new_empty(gradient.size(0), round(heads), *gradient.shape[2:])


def _attention(
    has_flash: bool,
    packed: bool,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    if has_flash and attn_mask is None and query.dtype != torch.float32:
        result = aten._scaled_dot_product_flash_attention(query, key, value, dropout_p, is_causal)[0]
        if type(result) is Tensor and result.requires_grad:
            result.register_hook(partial(_flash_scratch, key.size(1) / query.size(1)))
        return result
    if packed:  # Each row gets its own call with ungrouped heads, and the results are joined in a copy.
        key, value = (tensor.repeat_interleave(query.size(1) // tensor.size(1), 1) for tensor in (key, value))
        return aten._scaled_dot_product_efficient_attention(query, key, value, None, True, dropout_p, True)[0].clone()
    if attn_mask is not None and attn_mask.dtype == torch.bool:
        attn_mask = torch.where(attn_mask, torch.zeros((), dtype=query.dtype), -torch.inf)
    # The efficient kernel takes neither grouped heads nor a bias that is transposed.
    if key.size(1) != query.size(1) or (attn_mask is not None and attn_mask.stride(-1) != 1):
        math = aten._scaled_dot_product_attention_math
        return math(query, key, value, attn_mask, dropout_p, is_causal, enable_gqa=enable_gqa)[0]
    bias = None if attn_mask is None else attn_mask.expand(*query.shape[:3], key.size(2))
    return aten._scaled_dot_product_efficient_attention(query, key, value, bias, True, dropout_p, is_causal)[0]
