"""DDP with no fp32 master weights: in fp32 itself, or in bf16 with adamw_8bit."""

from contextlib import nullcontext

import torch
from lightning.fabric import Fabric
from torch import Tensor

from ...choices import chosen
from ...common import Batch, Group, Model
from ...job.config import Config
from ..placing import place_weights
from .engine import TrainingEngine, Work
from .optimizers import OptimizerBuilder, checked_optimizer, clip_and_step, clip_in_kernel, is_fused_adamw, total_norm


class Strategy(TrainingEngine):
    """DDP: every device holds the whole model, and they average their gradients."""

    def __init__(self, cfg: Config, fabric: Fabric, model: Model, make: OptimizerBuilder, groups: list[Group]) -> None:
        super().__init__(cfg, fabric, model)
        place_weights(cfg, model, fabric.device, torch.bfloat16 if chosen.adamw_8bit else torch.float32)
        self.synced = fabric.world_size > 1
        self.module = fabric.setup_module(self.module) if self.synced else self.module.to(fabric.device)
        self.weights = dict(model.named_parameters())
        self.optimizer = checked_optimizer(self, make, groups, self.weights, sharded=False)

    def forward(self, work: Work, batch: Batch, last: bool) -> Tensor:
        """DDP decides in the forward pass whether the backward pass will average the gradients."""
        with self.fabric.no_backward_sync(self.module) if self.synced and not last else nullcontext():
            return self.module(work, batch)

    def backward(self, loss: Tensor, last: bool) -> None:
        loss.backward()

    def step(self, clip: float) -> float:
        gradients = [weight.grad for weight in self.weights.values() if weight.grad is not None]
        norm = total_norm(gradients)
        if is_fused_adamw(self.optimizer):
            clip_in_kernel(self.optimizer, norm, clip)
            self.optimizer.step()
        else:
            clip_and_step(self.optimizer, gradients, norm.item(), clip)
        self.optimizer.zero_grad()
        return norm.item()

    def read(self, name: str, key: str | None = None) -> Tensor:
        return self.optimizer.state[self.weights[name]][key] if key else self.weights[name].detach()

    def write(self, name: str, value: Tensor, key: str | None = None) -> None:
        self.read(name, key).copy_(value)
