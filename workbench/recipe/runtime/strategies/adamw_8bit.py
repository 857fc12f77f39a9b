"""AdamW on bf16 weights, with 8-bit moments and no fp32 master weights."""

import math
import random
from collections.abc import Callable
from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from ...choices import chosen
from ...common import Group
from ..compiling import compiled
from ..sizes import MOMENT_BLOCK, blocks_updated_together

MOMENT_KEYS = ("exp_avg", "exp_avg_scale", "exp_avg_sq", "exp_avg_sq_scale")
NOISE_LENGTH = 2**21


def local_part(tensor: Tensor) -> Tensor:
    return tensor.to_local() if isinstance(tensor, DTensor) else tensor


def round_to_bf16(values: Tensor, push: Tensor | int) -> Tensor:
    """Rounds away from zero where `push`, a number of 16 bits, carries over. The result is still stored in fp32."""
    return ((values.view(torch.int32) + push) & -(2**16)).view(torch.float32)


def block_scales(magnitudes: Tensor) -> Tensor:
    return round_to_bf16(magnitudes.amax(1, keepdim=True).clamp(min=1e-20), 2**16 - 1)


def moment_root(code: Tensor, scale: Tensor) -> Tensor:
    """The second moment's square root. Its code is a further root, which gives it a wide range."""
    return (code.float() * (1 / 255)).square() * scale.float()


def update_blocks(weight: Tensor, gradient: Tensor, state: list[Tensor], noise: list[Tensor], numbers: Tensor) -> None:
    """Each row is one block. The first moment is kept as a multiple of the second's root, which varies far less."""
    mean_code, mean_scale, square_code, square_scale = state
    beta1, beta2, epsilon, kept, stride, unbiasing = numbers.unbind()
    gradient, root = gradient.float(), moment_root(square_code, square_scale)
    mean = beta1 * mean_code.float() * (1 / 127) * mean_scale.float() * root + (1 - beta1) * gradient
    root = (beta2 * root.square() + (1 - beta2) * gradient.square()).sqrt()
    moved = kept * weight.float() - stride * mean / (root * unbiasing + epsilon)
    # All three are rounded stochastically, since a step often changes them by less than they can resolve.
    bits = noise[0] ^ noise[1]
    weight.copy_(round_to_bf16(moved, bits & 0xFFFF))
    mean_push, square_push = [(((bits >> shift) & 255).float() + 0.5) * (1 / 256) for shift in (16, 24)]
    root_top = block_scales(root)
    code = (255 * (root / root_top).sqrt() + square_push).floor().clamp(1, 255)
    mean = mean / moment_root(code, root_top)
    mean_top = block_scales(mean.abs())
    for old, new in zip(state, ((127 * mean / mean_top + mean_push).floor(), mean_top, code, root_top), strict=True):
        old.copy_(new)


fused_update_blocks = compiled(update_blocks, dynamic=False)


@cache
def noise_table(device: torch.device) -> Tensor:
    """It is drawn on the CPU, since GPUs of different models would draw different numbers."""
    generator = torch.Generator().manual_seed(0)
    return torch.randint(-(2**31), 2**31, (NOISE_LENGTH,), generator=generator, dtype=torch.int32).to(device)


def update_weight(weight: Tensor, gradient: Tensor, state: dict[str, Any], numbers: Tensor, seed: str) -> None:
    """A slice at a time, so that the temporaries are small. `seed` alone decides how it rounds."""
    blocks, table, draws = state["exp_avg_scale"].numel(), noise_table(weight.device), random.Random(seed)
    moments = [state[key] for key in MOMENT_KEYS]
    tensors = [tensor.view(blocks, -1) for tensor in (weight, gradient.contiguous(), *moments)]
    for pieces in zip(*(tensor.split(blocks_updated_together(chosen.compile)) for tensor in tensors), strict=True):
        # A number's noise is its row's XOR its column's. A compiled kernel wants its inputs aligned to 16 bytes.
        by_row, by_column = (table[draws.randrange(0, NOISE_LENGTH - n, 4) :][:n] for n in pieces[0].shape)
        rows = [tensor.data for tensor in (*pieces, by_row[:, None])]  # Cut off from the tensors that they view.
        if chosen.compile:
            for tensor in rows:  # There is then one graph for each size of block.
                torch._dynamo.maybe_mark_dynamic(tensor, 0)
            fused_update_blocks(rows[0], rows[1], rows[2:6], [rows[6], by_column.data], numbers)
        else:
            update_blocks(rows[0], rows[1], rows[2:6], [rows[6], by_column], numbers)


class AdamW8bit(torch.optim.Optimizer):
    """Its rounding follows from the step and the weight, so replicas never drift and a resumed run rounds alike.

    No block of moments crosses a weight's rows. FSDP shards by rows, so the state is the same on any number of devices.
    """

    def __init__(self, groups: list[Group], lr: float, betas: tuple[float, float], eps: float) -> None:
        super().__init__(groups, {"lr": lr, "betas": betas, "eps": eps, "weight_decay": 0.0})
        for weight in (weight for group in self.param_groups for weight in group["params"]):
            own, width = local_part(weight.detach()), weight.shape[1:].numel()
            scales = own.new_zeros(*own.shape[:1], width // math.gcd(width, MOMENT_BLOCK), dtype=torch.bfloat16)
            means, squares = torch.zeros_like(own, dtype=torch.int8), torch.zeros_like(own, dtype=torch.uint8)
            self.state[weight] = dict(zip(MOMENT_KEYS, (means, scales, squares, scales.clone()), strict=True), step=0)

    @torch.no_grad()
    def step(self, closure: Callable[[], float] | None = None) -> Any:
        for place, group in enumerate(self.param_groups):
            (beta1, beta2), lr, numbers = group["betas"], group["lr"], dict[int, Tensor]()
            for index, weight in enumerate(group["params"]):
                if weight.grad is None:
                    continue
                state, own = self.state[weight], local_part(weight)
                count = state["step"] = state["step"] + 1
                if count not in numbers:  # Sending them to a GPU makes the host wait for it.
                    values = [beta1, beta2, group["eps"], 1 - lr * group["weight_decay"], lr / (1 - beta1**count)]
                    numbers[count] = torch.tensor([*values, (1 - beta2**count) ** -0.5], device=own.device)
                if own.numel():  # The last ranks' shards may be empty.
                    update_weight(own, local_part(weight.grad), state, numbers[count], f"{count} {place} {index}")
