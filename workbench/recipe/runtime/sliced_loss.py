"""The head and the loss, on the trained tokens alone and a slice of them at a time, so that few logits exist."""

from collections.abc import Callable
from functools import partial
from typing import Any, TypeAlias

import torch
from torch import Tensor
from torch.nn.functional import pad

from ..choices import chosen
from ..common import IGNORE, Model
from ..job.config import Config
from .compiling import compiled, mark_dynamic
from .sizes import loss_slices

TokenLoss: TypeAlias = Callable[[Tensor, Tensor], Tensor]


def scaled_and_capped(cfg: Config, logits: Tensor) -> Tensor:
    """What the model does to its head's result."""
    logits = logits * cfg.logit_scale
    return cfg.logit_cap * torch.tanh(logits / cfg.logit_cap) if cfg.logit_cap else logits


def losses_of_slice(cfg: Config, loss: TokenLoss, vocabulary: int, logits: Tensor, labels: Tensor) -> Tensor:
    logits = logits[None, :, :vocabulary].float()
    return loss(scaled_and_capped(cfg, logits) if chosen.scaled_logits else logits, labels[None])[0]


score_slice = compiled(losses_of_slice) if chosen.compile else losses_of_slice  # Compiled, it stores no fp32 logits.


def through_head(
    score: TokenLoss, labels: Tensor, changed: Tensor | None, inputs: tuple[Any, ...], wanted: list[bool],
    factors: Tensor | None = None,
) -> tuple[Tensor, list[Any]]:  # fmt: skip
    """Each token's loss, and the `wanted` gradients of the losses' sum, in which each loss has its factor.

    `inputs` are the hidden states, the head's weight and bias, and what to add to the logits of the `changed` tokens.
    """
    hidden, weight, bias, changes = inputs
    vocabulary, losses = len(weight), torch.empty_like(labels, dtype=torch.float32)
    if extra := -vocabulary % 64 * (weight.is_cuda and vocabulary % 8 > 0):  # Tensor cores need aligned rows.
        weight, bias = pad(weight, (0, 0, 0, extra)), bias if bias is None else pad(bias, (0, extra))
    sums = [
        torch.zeros_like(like) if on else None for like, on in zip((hidden, weight, bias, changes), wanted, strict=True)
    ]
    count = loss_slices(len(labels), vocabulary, any(wanted) if chosen.compile else False, wanted[1])
    for number in range(count):
        part = slice(len(labels) * number // count, len(labels) * (number + 1) // count)
        logits, targets = torch.nn.functional.linear(hidden[part], weight, bias), labels[part]
        if changed is not None:
            logits.index_add_(1, changed, changes[part])
        if chosen.compile:
            mark_dynamic(0, logits, targets)
        with torch.set_grad_enabled(any(wanted)):
            scored = score(logits.requires_grad_(any(wanted)), targets)
        losses[part] = scored
        if any(wanted):
            (logits,) = torch.autograd.grad(
                scored, logits, torch.ones_like(scored) if factors is None else factors[part]
            )
            add_gradients(sums, part, logits, hidden[part], weight, changed)
        del logits, scored
    return losses, [sums[0], *(total if total is None else total[:vocabulary] for total in sums[1:3]), sums[3]]


def add_gradients(
    sums: list[Any], part: slice, of_logits: Tensor, hidden: Tensor, weight: Tensor, changed: Any
) -> None:
    if sums[0] is not None:
        torch.mm(of_logits, weight, out=sums[0][part])
    if sums[1] is not None:
        sums[1].addmm_(of_logits.T, hidden)
    if sums[2] is not None:
        sums[2].add_(of_logits.sum(0))
    if sums[3] is not None:
        sums[3][part] = of_logits[:, changed]


class SlicedLoss(torch.autograd.Function):
    """The gradients are found in the forward pass, while each slice's logits exist, and are only scaled afterwards.

    The logits are computed a second time in fp16, whose gradients need the loss scale from the start, and where the
    head trains and the tokens turn out to be weighted unequally.
    """

    @staticmethod
    def forward(ctx: Any, score: TokenLoss, labels: Tensor, changed: Tensor | None, *inputs: Any) -> Tensor:
        ctx.run, ctx.wanted = partial(through_head, score, labels, changed), list(ctx.needs_input_grad[3:])
        ctx.save_for_backward(*inputs)
        early = inputs[0].dtype != torch.float16
        if chosen.pairs:
            early = early and not any(ctx.wanted[1:3])  # Their tokens are always weighted unequally.
        losses, gradients = ctx.run(inputs, [on and early for on in ctx.wanted])
        ctx.gradients = gradients if early else None
        return losses

    @staticmethod
    def backward(ctx: Any, factors: Tensor) -> tuple[Tensor | None, ...]:
        gradients, ctx.gradients = ctx.gradients, None
        distinct = factors.unique().tolist() if any(ctx.wanted[1:3]) else []
        if gradients is None or len(distinct) > 1:
            del gradients
            return None, None, None, *ctx.run(ctx.saved_tensors, ctx.wanted, factors.contiguous())[1]
        scales = [factors[:, None], sum(distinct), sum(distinct), factors[:, None]]
        return (
            None,
            None,
            None,
            *(g if g is None else g.mul_(scale) for g, scale in zip(gradients, scales, strict=True)),
        )


def sliced_losses(cfg: Config, model: Model, loss: TokenLoss, labels: Tensor, inputs: dict[str, Tensor]) -> Tensor:
    """The same as `loss(model(**inputs).logits, labels)`. All that the model does before its head still runs."""
    head, outputs = model.get_output_embeddings(), []
    if type(head).__name__ != "Linear" or hasattr(head, "base_layer"):  # It is quantized, or has an adapter.
        return loss(model(**inputs, use_cache=False).logits, labels)
    trained = (labels.flatten() != IGNORE).nonzero()[:, 0]  # This waits for the GPU, so it precedes the blocks.

    def losses_for_logits(hidden: Tensor) -> Tensor:
        hidden, changed = hidden.flatten(0, 1).index_select(0, trained), getattr(head, "changed_tokens", None)
        given = (hidden, head.weight, head.bias, None if changed is None else head.row_changes(hidden))
        known = (partial(score_slice, cfg, loss, len(head.weight)), labels.flatten()[trained], changed)
        losses = (
            SlicedLoss.apply(*known, *given) if torch.is_grad_enabled() else through_head(*known, given, [False] * 4)[0]
        )
        return losses.new_zeros(labels.numel()).index_copy(0, trained, losses).view_as(labels)

    head.forward = losses_for_logits
    try:
        with head.register_forward_hook(lambda _, __, output: outputs.append(output)):
            returned = model(**inputs, use_cache=False).logits
    finally:
        del head.forward
    expected = scaled_and_capped(cfg, outputs[0]) if chosen.scaled_logits else outputs[0]
    if returned.data_ptr() != expected.data_ptr() and not torch.allclose(returned, expected, 1e-4, equal_nan=True):
        raise ValueError("This model changes its logits after its head. Export the script again for it.")
    return outputs[0]
