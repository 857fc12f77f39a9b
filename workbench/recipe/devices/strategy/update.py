from typing import Any

import torch
from torch import Tensor

from ...config import Config


def total_norm(gradients: list[Tensor]) -> Tensor:
    if gradients[0].is_cuda:
        return torch.stack(torch._foreach_norm(gradients, 2, dtype=torch.float32)).norm()
    # A CPU's norm() loses the small terms of a large tensor, about a thousandth for GPT-2's embedding. sum() does not.
    return torch.stack([gradient.float().square().sum() for gradient in gradients]).sum().sqrt()


def set_clipping(cfg: Config, optimizer: Any, norm: Tensor, scale: float = 1) -> Tensor:
    """The gradients and `norm` are `scale` times too large. Returns the true norm; an overflow makes no update.

    Fused AdamW divides and skips by itself, so the host need not wait to learn the norm.
    """
    norm = norm / scale
    excess = ((norm + 1e-6) / cfg.clip).clamp(min=1) if cfg.clip else torch.ones_like(norm)
    optimizer.grad_scale, optimizer.found_inf = excess * scale, (~norm.isfinite()).float()
    return norm
