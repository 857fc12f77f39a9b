"""Activation checkpointing, and what a decoder adds to it for long rows."""

import math
import re
from collections.abc import Callable
from contextlib import nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import saved_tensors_hooks
from torch.utils._pytree import tree_map
from torch.utils.checkpoint import checkpoint

from ..choices import chosen
from ..common import Model
from .layers import find_blocks
from .sizes import MLP_SLICES, OFFLOADED_PIECE


def send_to_host(tensor: Tensor) -> tuple[Tensor, list[Tensor]]:
    """In pieces of one size, since torch rounds each pinned buffer up to a power of two."""
    pieces = [piece.to("cpu", non_blocking=True) for piece in tensor.detach().flatten().split(OFFLOADED_PIECE)]
    return tensor.new_empty(()).expand(tensor.shape), pieces


def fetch_from_host(sent: tuple[Tensor, list[Tensor]]) -> Tensor:
    tensor = sent[0].new_empty(sent[0].shape)
    for place, piece in zip(tensor.view(-1).split(OFFLOADED_PIECE), sent[1], strict=True):
        place.copy_(piece, non_blocking=True)
    return tensor


def checkpointed(forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """The reentrant kind would silently drop the gradients of adapters above frozen embeddings."""
    if not torch.is_grad_enabled():
        return forward(*args, **kwargs)
    if chosen.offloaded_activations:
        args = args or (kwargs.pop("hidden_states"),)
        with saved_tensors_hooks(send_to_host, fetch_from_host) if args[0].is_cuda else nullcontext():
            return checkpoint(partial(forward, **kwargs), *args, use_reentrant=False)
    else:
        return checkpoint(partial(forward, **kwargs), *args, use_reentrant=False)


def in_slices(forward: Callable[..., Any], hidden: Tensor, *args: Any, **kwargs: Any) -> Any:
    """Each slice of the tokens is checkpointed, so the backward pass holds one slice's activations at a time."""
    if args or kwargs or not torch.is_grad_enabled():
        return forward(hidden, *args, **kwargs)

    def joined(*parts: Any) -> Tensor | None:
        whole = None if parts[0] is None else torch.cat(parts, -2)
        return whole.view(*hidden.shape[:-1], -1) if whole is not None and whole.ndim == 3 else whole

    slices = hidden.flatten(0, -2)[None].chunk(MLP_SLICES, 1)
    return tree_map(joined, *(checkpoint(forward, part, use_reentrant=False) for part in slices))


def slice_mlps(model: Model) -> None:
    """The norms too, which keep their input in fp32. In a model that can be packed, only attention mixes tokens."""
    for block in find_blocks(model).values():
        for layer in block.children():
            # A family's name may hold one of these words too, as in Qwen3MoeAttention.
            if re.search("(mlp|moe|feedforward|norm)(?!.*attention)", type(layer).__name__.lower()):
                layer.forward = partial(in_slices, layer.forward)


def checkpoint_activations(model: Model, share: float) -> None:
    # Later versions of transformers have the first name, and deprecate the second.
    enable = getattr(model, "activation_checkpointing_enable", None) or model.gradient_checkpointing_enable
    enable({"use_reentrant": False})
    blocks: list[Model] = list(find_blocks(model).values())
    for place, block in enumerate(blocks):
        wanted = math.ceil(place * share) < (place + 1) * share  # These blocks lie evenly among the rest.
        if chosen.causal or chosen.packed_rows:
            # Some versions of transformers checkpoint inside the compiled `forward`, which then needs a second graph.
            block.gradient_checkpointing = False
            block.forward = partial(checkpointed, block.forward) if wanted else block.forward
        else:
            if not wanted:
                block.gradient_checkpointing = False
