import math

import torch
from torch import Tensor
from torch.nn.utils import get_total_norm

from ...config import Config


def total_norm(gradients: list[Tensor]) -> Tensor:
    if gradients[0].is_cuda:
        return get_total_norm(gradients)
    # A CPU's norm() loses the small terms of a large tensor, about a thousandth for GPT-2's embedding. sum() does not.
    return torch.stack([gradient.square().sum() for gradient in gradients]).sum().sqrt()


def clip_and_update(cfg: Config, optimizer: torch.optim.Optimizer, gradients: list[Tensor], norm: float) -> float:
    """A gradient that has overflowed makes no update."""
    if math.isfinite(norm):
        if 0 < cfg.clip < norm:
            for gradient in gradients:
                gradient.mul_(cfg.clip / (norm + 1e-6))
        optimizer.step()
    optimizer.zero_grad()
    return norm
