"""Sequence packing for decoders: a micro-batch's rows are laid end to end, and each attends only to itself."""

import re
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import partial
from typing import Any, NamedTuple, TypeAlias

import torch
from torch import Tensor
from torch.nn.functional import pad, scaled_dot_product_attention
from transformers import AttentionInterface, AttentionMaskInterface

from ..common import Model
from .layers import RECURRENT, find_blocks

Places: TypeAlias = tuple[Tensor, ...]  # Of tokens in a padded batch: their rows, and their positions.


class PackedRows(NamedTuple):
    """Takes the place of the attention mask, which every model hands from its top to each attention layer."""

    bounds: Tensor  # Where each row starts, and where the last one ends.
    longest: Tensor  # As long as the longest row. A number would have the blocks compiled again for each value.
    window: int | None = None


packed_rows: ContextVar[PackedRows | None] = ContextVar("packed_rows", default=None)


def packed_mask(own: str, **options: Any) -> Any:
    rows = packed_rows.get()
    return rows._replace(window=options.get("local_size")) if rows else AttentionMaskInterface()[own](**options)


def has_flash_attention(query: Tensor, value: Tensor) -> bool:
    width = query.size(-1)
    suits = query.is_cuda and query.dtype != torch.float32 and width == value.size(-1) and width % 8 == 0
    # Wider heads need more shared memory in the backward pass than most GPUs have.
    return suits and width <= 192 and torch.cuda.get_device_capability(query.device) >= (8, 0)


def flash_attention(query: Tensor, key: Tensor, value: Tensor, rows: PackedRows, options: dict[str, Any]) -> Tensor:
    """The kernel behind torch's varlen_attn, which itself passes on neither dropout nor, in 2.11, grouped heads."""
    query, key, value = (tensor.squeeze(0).transpose(0, 1) for tensor in (query, key, value))
    window = {"window_size_left": rows.window - 1, "window_size_right": 0} if rows.window else {}
    sizes, dropout = (rows.bounds, rows.bounds, len(rows.longest), len(rows.longest)), options.get("dropout", 0.0)
    attend = torch.ops.aten._flash_attention_forward
    return attend(query, key, value, *sizes, dropout, True, False, scale=options.get("scaling"), **window)[0][None]


def attend_to_row(own: str, module: Model, row: tuple[Tensor, ...], window: int | None, options: Any) -> Tensor:
    query, key, value = row
    length, visible = query.size(2), None
    if own == "eager" or length > (window or length):
        visible = query.new_ones(1, 1, length, length, dtype=torch.bool).tril_().triu_(1 - (window or length))
    if own == "eager":
        assert visible is not None
        mask = query.new_zeros(visible.shape).masked_fill_(~visible, torch.finfo(query.dtype).min)
        return own_attention(own, module)(module, query, key, value, mask, **options)[0]
    if query.is_cuda:  # With grouped heads, a GPU that lacks flash attention would hold all the scores.
        key, value = (tensor.repeat_interleave(query.size(1) // tensor.size(1), 1) for tensor in (key, value))
    settings = {"is_causal": visible is None, "scale": options.get("scaling"), "enable_gqa": not query.is_cuda}
    return scaled_dot_product_attention(query, key, value, visible, options.get("dropout", 0.0), **settings).transpose(
        1, 2
    )


@torch.compiler.disable
def attention_by_row(own: str, module: Model, tensors: tuple[Tensor, ...], rows: PackedRows, options: Any) -> Tensor:
    """For CPUs, GPUs before Ampere, fp32, and models whose attention has more to it, such as sinks."""
    lengths = rows.bounds.diff().tolist()
    each = zip(*(tensor.split(lengths, 2) for tensor in tensors), strict=True)
    return torch.cat([attend_to_row(own, module, row, rows.window, options) for row in each], 1)


def own_attention(own: str, module: Model) -> Callable[..., Any]:
    return sys.modules[type(module).__module__].eager_attention_forward if own == "eager" else AttentionInterface()[own]


def packed_attention(
    own: str, module: Model, query: Tensor, key: Tensor, value: Tensor, attention_mask: Any, **options: Any
) -> Any:
    if not isinstance(attention_mask, PackedRows):  # As when the model generates.
        return own_attention(own, module)(module, query, key, value, attention_mask, **options)
    if own == "sdpa" and has_flash_attention(query, value):
        return flash_attention(query, key, value, attention_mask, options), None
    return attention_by_row(own, module, (query, key, value), attention_mask, options), None


def use_packed_attention(model: Model) -> None:
    config = model.config.get_text_config()
    own = config._attn_implementation
    AttentionInterface.register(f"packed_{own}", partial(packed_attention, own))
    AttentionMaskInterface.register(f"packed_{own}", partial(packed_mask, own))
    config._attn_implementation = f"packed_{own}"


def is_like_planned(model: Model, architecture: str) -> bool:
    """A flag may name another model than the one whose packed logits were checked."""
    kinds = {type(module).__name__ for block in find_blocks(model).values() for module in block.modules()}
    return model.config.model_type == architecture and not re.search(f"{RECURRENT}|Conv1d", " ".join(kinds))


@contextmanager
def rows_packed(input_ids: Tensor, attention_mask: Tensor) -> Iterator[tuple[Places, dict[str, Tensor]]]:
    """Where the real tokens are, and the model's inputs with the padding taken out."""
    lengths, real = attention_mask.sum(1), attention_mask.nonzero(as_tuple=True)
    bounds, longest = pad(lengths.cumsum(0), (1, 0)).int(), lengths.new_empty(int(lengths.max()))
    outer = packed_rows.set(PackedRows(bounds, longest))
    try:
        yield real, {"input_ids": input_ids[real][None], "position_ids": real[1][None].contiguous()}
    finally:
        packed_rows.reset(outer)


def padded_again(real: Places, shape: torch.Size, results: Tensor) -> Tensor:
    return results.new_zeros(*shape, *results.shape[2:]).index_put(real, results[0])


def call_packed(function: Callable[..., Tensor], input_ids: Tensor, attention_mask: Tensor, labels: Tensor) -> Tensor:
    """`function(labels, **inputs)` on the rows with their padding taken out. Its results go back to their places."""
    with rows_packed(input_ids, attention_mask) as (real, inputs):
        return padded_again(real, labels.shape, function(labels[real][None], **inputs))


def pack_below_head(model: Model) -> None:
    """A classifier then takes and gives padded rows as before. Its head's few numbers go back to their places."""
    *_, head = (layer for layer in model.modules() if isinstance(layer, torch.nn.Linear))
    own_forward = model.base_model.forward

    def forward(input_ids: Tensor, attention_mask: Tensor | None = None, **options: Any) -> Any:
        mask = torch.ones_like(input_ids) if attention_mask is None else attention_mask
        with rows_packed(input_ids, mask) as (real, inputs):
            vars(head)["pad_again"] = partial(padded_again, real, input_ids.shape)
            if options.get("token_type_ids") is not None:
                inputs["token_type_ids"] = options["token_type_ids"][real][None]
            return own_forward(**options | inputs | {"use_cache": False})

    model.base_model.forward = forward
    head.register_forward_hook(lambda _, __, logits: vars(head).pop("pad_again")(logits))
