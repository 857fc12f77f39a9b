import math

import torch
from torch import Tensor
from torch.nn.utils import get_total_norm
from torch.optim import Optimizer

from ...config import Config


def total_norm(gradients: list[Tensor]) -> Tensor:
    if gradients[0].is_cuda:
        return get_total_norm(gradients)
    # A CPU's norm() loses the small terms of a large tensor, about a thousandth for GPT-2's embedding. sum() does not.
    return torch.stack([gradient.square().sum() for gradient in gradients]).sum().sqrt()


def clip_and_update(cfg: Config, optimizer: Optimizer, gradients: list[Tensor], norm: float, scale: float = 1) -> float:
    """The gradients and `norm` are `scale` times too large. Returns the true norm; an overflow makes no update."""
    norm /= scale
    if math.isfinite(norm):
        factor = (cfg.clip / (norm + 1e-6) if 0 < cfg.clip < norm else 1) / scale
        if factor != 1:
            for gradient in gradients:
                gradient.mul_(factor)
        optimizer.step()
    optimizer.zero_grad()
    return norm
