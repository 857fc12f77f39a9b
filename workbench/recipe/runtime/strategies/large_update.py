"""A large weight's whole AdamW update in one kernel."""

from typing import Any

import torch
from torch import Tensor

from ..compiling import compiled
from .optimizers import ADAM_MOMENTS

LARGE = 2**20  # For fewer numbers, calling the kernel costs more than it saves.
ROW = 64  # Told that its size is a multiple of this, the kernel moves several numbers at a time.


def is_large(master: Tensor) -> bool:
    return master.numel() >= LARGE and master.numel() % ROW == 0 and master.is_contiguous()


def adamw(weight: Tensor, gradient: Tensor, state: list[Tensor], numbers: Tensor) -> None:
    torch._check(weight.size(1) == ROW)
    master, mean, square = state
    overflow, clipping, beta1, beta2, epsilon, kept, stride, unbiasing = numbers.unbind()
    gradient = gradient.float() * clipping
    mean, square = beta1 * mean + (1 - beta1) * gradient, beta2 * square + (1 - beta2) * gradient**2
    master = kept * master - stride * mean / ((square * unbiasing).sqrt() + epsilon)
    for old, new in zip(state, (master, mean, square), strict=True):
        old.copy_(torch.where(overflow > 0, old, new))
    weight.copy_(state[0])


# Tuning the kernel would copy all that it changes.
fused_adamw = compiled(adamw, dynamic=True, options={"triton.autotune_pointwise": False})


def adamw_numbers(optimizer: Any, group: dict[str, Any], masters: list[Tensor]) -> Tensor:
    """Counts the update, and gives a row for each weight. The kernel would work these out again in every thread."""
    for master in masters:
        if "step" not in optimizer.state[master]:
            optimizer.state[master]["step"] = master.new_zeros(())
    counts = [optimizer.state[master]["step"] for master in masters]
    torch._foreach_add_(counts, [1 - optimizer.found_inf] * len(counts))
    (beta1, beta2), lr, count = group["betas"], group["lr"], torch.stack(counts)
    numbers = [optimizer.found_inf, 1 / optimizer.grad_scale]
    numbers += [count.new_full((), value) for value in (beta1, beta2, group["eps"], 1 - lr * group["weight_decay"])]
    numbers += [lr / (1 - beta1**count), 1 / (1 - beta2**count)]
    return torch.stack(torch.broadcast_tensors(*numbers), 1)


def update_large_weights(optimizer: Any, weights: dict[str, Tensor]) -> None:
    """Casts, clips and applies AdamW with half the memory traffic. The optimizer is left with the small weights."""
    for group in optimizer.param_groups:
        pairs = zip(group["params"], map(weights.__getitem__, group["names"]), strict=True)
        large = {master: weight for master, weight in pairs if is_large(master)}
        due = [master for master, weight in large.items() if weight.grad is not None or master.grad is not None]
        for master, numbers in zip(due, adamw_numbers(optimizer, group, due) if due else [], strict=True):
            weight, state = large[master], optimizer.state[master]
            state |= {moment: torch.zeros_like(master) for moment in ADAM_MOMENTS if moment not in state}
            gradient: Any = weight.grad if master.grad is None else master.grad
            # In rows, and cut off from the tensors that they view, all sizes share one graph.
            tensors = (weight.data, gradient, master, *map(state.get, ADAM_MOMENTS))
            rows = [tensor.view(-1, ROW).data for tensor in tensors]
            fused_adamw(rows[0], rows[1], rows[2:], numbers.data)
            weight.grad = master.grad = None
