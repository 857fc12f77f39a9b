"""Follows a decoder whose activations are offloaded and whose MLPs are sliced."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch.autograd.graph import saved_tensors_hooks
from torch.utils.checkpoint import checkpoint

from ...recipe.runtime.sizes import MLP_SLICES
from ..profile import Moment


def offloading(forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """The block's input is forgotten until the backward pass, as one on the host is to a GPU."""
    with saved_tensors_hooks(lambda sent: (sent.shape, sent.dtype), lambda like: torch.zeros(like[0], dtype=like[1])):
        return checkpoint(partial(forward, **kwargs), *args, use_reentrant=False)


def per_token(moments: list[Moment]) -> list[Moment]:
    """The traced rows were longer by the number of slices, so that each slice had the prime length."""
    return [
        replace(moment, live={powers: factor / MLP_SLICES ** powers[1] for powers, factor in moment.live.items()})
        for moment in moments
    ]
