"""torch.compile, with a fallback for when it fails."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch._dynamo.exc import TorchDynamoException
from torch.nn.functional import pad

from ..common import Model
from .layers import find_blocks
from .telemetry.events import EventLog

compile_failures: list[str] = []


def compiled(function: Callable[..., Any], **options: Any) -> Callable[..., Any]:
    """The function compiled; or as it is, once compiling anything has failed."""
    fast = torch.compile(function, **options)

    def call(*args: Any, **kwargs: Any) -> Any:
        if not compile_failures:
            try:
                return fast(*args, **kwargs)
            except TorchDynamoException as error:
                compile_failures.append(str(error).strip().splitlines()[0])
        return function(*args, **kwargs)

    return call


def report_compile_failure(events: EventLog) -> None:
    if compile_failures and compile_failures[0]:
        events.note(f"Compiling failed, so training goes on without it, more slowly. {compile_failures[0]}")
        compile_failures[0] = ""


def compile_blocks(model: Model, dynamic: bool) -> None:
    """Identical blocks share one graph, which compiles in a fraction of the time that the whole model would take."""
    # Past the limit a block silently runs uncompiled. T5 has six kinds of block, each with and without a mask.
    torch._dynamo.config.recompile_limit = 32
    for block in find_blocks(model).values():
        block.forward = compiled(block.forward, dynamic=dynamic)


def head_losses(
    loss: Callable[[Tensor, Tensor], Tensor], hidden: Tensor, weight: Tensor, bias: Tensor | None, labels: Tensor,
    changes: tuple[Tensor, Tensor] | None,
) -> Tensor:  # fmt: skip
    """Compiled as one, the fp32 logits are never stored. `changes` are some tokens, and what to add to their logits."""
    vocabulary = weight.size(0)
    logits = hidden.flatten(0, 1) @ pad(weight, (0, 0, 0, -vocabulary % 64)).T  # Tensor cores want a multiple of 64.
    if changes:
        logits.index_add_(1, changes[0], changes[1].flatten(0, 1))
    logits = logits[:, :vocabulary].float()
    logits = logits if bias is None else logits + bias
    return loss(logits.unflatten(0, labels.shape), labels)


fused_head_losses = compiled(head_losses)
