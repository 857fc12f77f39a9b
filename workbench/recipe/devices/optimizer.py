"""AdamW and its schedule."""

import math
from collections import defaultdict
from typing import Any

import torch
from torch import Tensor

from ..config import Config
from ..kinds import Model
from .layer_rates import slow_lower_layers

MOMENTS = ("exp_avg", "exp_avg_sq")


def group_weights(cfg: Config, model: Model) -> list[dict[str, Any]]:
    """The trained weights' names, grouped by their settings. Biases and norms do not decay."""
    trained = {name: weight for name, weight in model.named_parameters() if weight.requires_grad}
    scales = dict.fromkeys(trained, 1.0)
    slow_lower_layers(cfg, model, scales)
    groups = defaultdict(list)
    for name, weight in trained.items():
        groups[scales[name], cfg.weight_decay if weight.squeeze().ndim > 1 else 0.0].append(name)
    return [{"names": names, "scale": scale, "weight_decay": decay} for (scale, decay), names in groups.items()]


def build_optimizer(cfg: Config, groups: list[dict[str, Any]], weights: dict[str, Tensor]) -> torch.optim.AdamW:
    groups = [group | {"params": [weights[name] for name in group["names"]]} for group in groups]
    return torch.optim.AdamW(groups, betas=(cfg.adam_beta1, cfg.adam_beta2), eps=cfg.adam_epsilon, fused=True)


def set_updates(optimizer: torch.optim.AdamW, master: Tensor, updates: int) -> None:
    """AdamW makes a weight's state only at its first update, so a resumed run must make it here."""
    if updates:
        state = optimizer.state[master]
        state |= {moment: torch.zeros_like(master) for moment in MOMENTS if moment not in state}
        state["step"] = torch.tensor(float(updates), device=master.device)


def learning_rate(cfg: Config, step: int, total_steps: int) -> float:
    """Steps count from 1, and neither the first nor the last has a rate of zero."""
    warmup = math.ceil(cfg.warmup * total_steps if cfg.warmup < 1 else cfg.warmup)
    if step <= warmup:
        return cfg.learning_rate * step / warmup
    done = (step - 1 - warmup) / (total_steps - warmup)
    factors = {"constant": 1.0, "linear": 1 - done, "cosine": (1 + math.cos(math.pi * done)) / 2}
    return cfg.learning_rate * factors[cfg.schedule]
