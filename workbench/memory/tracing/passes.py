"""One forward and backward pass of the script's own loss, through a model whose weights are placeholders."""

from collections import defaultdict
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from ..profile import Bytes, Moment, Shape
from .placeholders import PlaceholderMode, placeholder_like
from .timeline import Timeline

TRACED_BLOCKS = 3  # The first and the last are special. The rest are extrapolated from the middle one.


@dataclass(frozen=True)
class Stack:
    blocks: list[nn.Module]
    left_out: int
    keeps_activations: bool = True


def use_placeholders(model: Any, blocks: dict[str, nn.Module], dtype: torch.dtype) -> list[Stack]:
    """Turn a model on the meta device into one that can run, with its repeated blocks cut down."""
    lists = defaultdict(list)
    for name, block in blocks.items():
        lists[name.rpartition(".")[0]].append(block)
    stacks = []
    for name, members in lists.items():
        alike = len({tuple(weight.shape for weight in block.parameters()) for block in members[1:]}) == 1
        count = TRACED_BLOCKS if alike else len(members)
        del model.get_submodule(name)[count:]
        stacks.append(Stack(members[:count], len(members[count:])))
    for weight in model.parameters():
        torch.utils.swap_tensors(weight, nn.Parameter(placeholder_like(weight, dtype), weight.requires_grad))
    for module in model.modules():
        for name, buffer in list(module.named_buffers(recurse=False)):
            setattr(module, name, placeholder_like(buffer))
    return stacks


def follow_pass(
    model: Any, stacks: list[Stack], shape: Shape, trained: int, loss: Callable[[Timeline], Tensor]
) -> list[Moment]:
    """Forward, and backward too where gradients are on. `trained` counts the parameters of the uncut model."""
    timeline = Timeline(shape, [*model.parameters(), *model.buffers()])

    def hand_over(weight: Tensor) -> None:
        """What becomes of a gradient is the strategy's business, so here it is only counted."""
        weight.grad = None
        timeline.gradients += weight.numel() / trained

    with ExitStack() as hooks, PlaceholderMode(timeline.note):
        for weight in model.parameters():
            if weight.requires_grad:
                hooks.enter_context(weight.register_post_accumulate_grad_hook(hand_over))
        for stack in stacks:
            if stack.left_out:
                _stand_in(stack, timeline, trained, hooks)
        first, last = stacks[0].blocks[0], stacks[-1].blocks[-1]
        hooks.enter_context(first.register_forward_pre_hook(partial(_before_blocks, timeline)))
        hooks.enter_context(last.register_forward_hook(partial(_after_blocks, timeline)))
        total = loss(timeline)
        if torch.is_grad_enabled():
            total.backward()
    return timeline.moments()


def _on_gradient(tensor: Any, action: Callable[[], None]) -> None:
    tensor = tensor[0] if isinstance(tensor, tuple | list) and tensor else tensor
    if isinstance(tensor, Tensor) and tensor.requires_grad:
        tensor.register_hook(lambda _: action())


def _before_blocks(timeline: Timeline, _: nn.Module, inputs: Any) -> None:
    if timeline.phase == "forward":  # Not when checkpointing runs the block again.
        _on_gradient(inputs, partial(timeline.enter, "embeddings"))


def _after_blocks(timeline: Timeline, _: nn.Module, __: Any, output: Any) -> None:
    if timeline.phase == "forward":
        timeline.enter("head")
        _on_gradient(output, partial(timeline.enter, "backward"))


def _stand_in(stack: Stack, timeline: Timeline, trained: int, hooks: ExitStack) -> None:
    """Count what the middle block keeps once more for each block left out, until the backward pass has passed them."""
    middle = stack.blocks[1]
    before: Bytes = {}

    def at_first(*_: Any) -> None:
        if timeline.phase == "forward":
            before.update(timeline.live)

    def at_middle(_: nn.Module, __: Any, output: Any) -> None:
        if timeline.phase == "forward":
            kept = {powers: factor - before.get(powers, 0) for powers, factor in timeline.live.items()}
            kept = kept if stack.keeps_activations else {}
            timeline.add(kept, stack.left_out)
            _on_gradient(output, partial(passed, kept))

    def passed(kept: Bytes) -> None:
        timeline.add(kept, -stack.left_out)
        timeline.gradients += stack.left_out * sum(w.numel() for w in middle.parameters() if w.requires_grad) / trained

    if torch.is_grad_enabled():
        hooks.enter_context(stack.blocks[0].register_forward_hook(at_first))
        hooks.enter_context(middle.register_forward_hook(at_middle))
