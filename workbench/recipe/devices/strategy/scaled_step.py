import math
from collections.abc import Iterable

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor
from torch.nn.utils import clip_grad_norm_

from ...config import Config


def scaled_step(cfg: Config, optimizer: torch.optim.Optimizer, scaler: torch.GradScaler, of: Iterable[Tensor]) -> float:
    """Clip and update, unless the gradient has overflowed. The scaler acts only in fp16."""
    scaler.unscale_(optimizer)
    total = clip_grad_norm_(of, cfg.clip or math.inf)
    norm = (total.full_tensor() if isinstance(total, DTensor) else total).item()
    if math.isfinite(norm):
        optimizer.step()
    scaler.update()
    optimizer.zero_grad()
    return norm
