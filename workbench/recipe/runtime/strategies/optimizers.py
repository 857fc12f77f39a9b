"""Building the job's optimizer, whichever it is, and stepping it."""

import math
from collections.abc import Callable
from typing import Any, TypeAlias

import torch
from torch import Tensor

from ...choices import chosen
from ...common import Group, Model
from ...job.config import Config
from .adamw_8bit import AdamW8bit
from .engine import Engine

OptimizerBuilder: TypeAlias = Callable[[Config, list[Group]], torch.optim.Optimizer]
ADAM_MOMENTS = ("exp_avg", "exp_avg_sq")


def named_groups(model: Model, groups: list[Group]) -> list[Group]:
    """The groups with `names` in place of `params`, since a strategy replaces the weights themselves."""
    if any("lr" in group for group in groups):
        raise ValueError("The schedule would overwrite a parameter group's `lr`. Give the group an `lr_scale` instead.")
    names = {weight: name for name, weight in model.named_parameters()}
    return [group | {"params": [], "names": [names[weight] for weight in group["params"]]} for group in groups]


def is_fused_adamw(optimizer: torch.optim.Optimizer) -> bool:
    """Whether it is the default optimizer, for which there are faster paths."""
    plain = (group["fused"] and not group["amsgrad"] and not group["maximize"] for group in optimizer.param_groups)
    return type(optimizer) is torch.optim.AdamW and all(plain)


def trial_updates(engine: Engine, make: OptimizerBuilder, groups: list[Group], in_pieces: bool) -> Tensor:
    """How far three steps move a small matrix in each group: taken whole, or flattened and cut as a shard is."""
    draws = torch.randn(4, len(groups), 8, 6, generator=torch.Generator().manual_seed(0)).to(engine.fabric.device)
    start, *gradients = [[list(m.flatten().split(20)) if in_pieces else [m] for m in draw] for draw in draws]
    weights = [[piece.clone().requires_grad_() for piece in pieces] for pieces in start]
    optimizer = make(engine.cfg, [g | {"params": own, "lr": 0.1} for g, own in zip(groups, weights, strict=True)])
    pieces = [piece for own in weights for piece in own]
    for gradient in gradients:
        for piece, values in zip(pieces, [values for own in gradient for values in own], strict=True):
            piece.grad = values.clone()
        optimizer.step()
    return torch.cat([piece.detach().flatten() for piece in pieces]) - draws[0].flatten()


def require_plain_step(engine: Engine, make: OptimizerBuilder, groups: list[Group], name: str) -> None:
    try:
        trial_updates(engine, make, groups, in_pieces=False)
    except (TypeError, RuntimeError) as error:
        raise ValueError(f"{name} cannot take a plain step on dense gradients ({error}). Choose another.") from None


def require_elementwise(engine: Engine, make: OptimizerBuilder, groups: list[Group], name: str) -> None:
    """An optimizer that looks at a weight's rows, columns or norm would compute something else on a shard of it."""
    whole = trial_updates(engine, make, groups, in_pieces=False)
    try:
        same = torch.allclose(trial_updates(engine, make, groups, in_pieces=True), whole, rtol=1e-3, atol=1e-6)
    except (ValueError, RuntimeError):  # It takes only matrices.
        same = False
    if not same:
        fix = "Export the script with the strategy ddp, or choose an elementwise optimizer, such as SGD or Adam."
        raise ValueError(f"{name} needs each weight whole, and this strategy gives it only shards. {fix}")


def checked_optimizer(
    engine: Engine, make: OptimizerBuilder, groups: list[Group], weights: dict[str, Tensor], sharded: bool
) -> torch.optim.Optimizer:
    """The job's optimizer on these tensors. One that cannot train them is refused here, before the first step."""
    cfg = engine.cfg
    optimizer = make(cfg, [group | {"params": [weights[name] for name in group["names"]]} for group in groups])
    name, held = type(optimizer).__name__, {name for group in optimizer.param_groups for name in group.get("names", [])}
    if missing := [key for key, weight in engine.model.named_parameters() if weight.requires_grad and key not in held]:
        raise ValueError(f"{name} has no group with {missing[0]}. Give it all the groups, or freeze that weight.")
    if (own := optimizer.defaults.get("lr")) != cfg.learning_rate and engine.fabric.is_global_zero:
        print(f"The schedule follows learning_rate = {cfg.learning_rate}. {name}'s own lr of {own} is not used.")
    if chosen.adamw_8bit:
        if not isinstance(optimizer, AdamW8bit):
            fix = "To use it, export the script with the optimizer adamw, and edit that."
            raise ValueError(f"{name} would lose small updates, since this script keeps no fp32 master weights. {fix}")
    else:
        if not is_fused_adamw(optimizer):
            require_plain_step(engine, make, groups, name)
            if sharded:
                require_elementwise(engine, make, groups, name)
    return optimizer


def total_norm(gradients: list[Tensor]) -> Tensor:
    if gradients[0].is_cuda:
        return torch.stack(torch._foreach_norm(gradients, 2, dtype=torch.float32)).norm()
    # A CPU's norm() loses the small terms of a large tensor, about a thousandth for GPT-2's embedding. sum() does not.
    return torch.stack([gradient.float().square().sum() for gradient in gradients]).sum().sqrt()


def clip_in_kernel(optimizer: Any, norm: Tensor, clip: float, scale: float = 1) -> None:
    """Fused AdamW divides the gradients and skips an overflow by itself, so the host need not wait for the norm."""
    excess = ((norm + 1e-6) / clip).clamp(min=1) if clip else torch.ones_like(norm)
    optimizer.grad_scale, optimizer.found_inf = excess * scale, (~norm.isfinite()).float()


def clip_and_step(
    optimizer: torch.optim.Optimizer, gradients: list[Tensor], norm: float, clip: float, scale: float = 1
) -> None:
    """For any optimizer. The gradients are `scale` times too large, and `norm` is their true norm."""
    if math.isfinite(norm):
        factor = (clip / (norm + 1e-6) if 0 < clip < norm else 1) / scale
        if factor != 1:
            torch._foreach_mul_(gradients, factor)
        optimizer.step()
