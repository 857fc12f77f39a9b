"""DDP in fp32."""

import torch
from lightning.fabric import Fabric
from torch import Tensor

from ...config import Config
from ...kinds import Batch, Model, Work
from ..engine import Engine
from ..optimizer import build_optimizer, group_weights
from .update import set_clipping, total_norm


class Trainer(Engine):
    """DDP: every device holds the whole model, and they average their gradients."""

    def __init__(self, cfg: Config, fabric: Fabric, model: Model) -> None:
        super().__init__(cfg, fabric, model)
        self.synced = fabric.world_size > 1
        self.module = fabric.setup_module(self.module) if self.synced else self.module.to(fabric.device)
        self.weights = dict(model.named_parameters())
        self.optimizer = build_optimizer(cfg, group_weights(cfg, model), self.weights)

    def accumulate(self, loss_of: Work, batch: Batch, last: bool) -> Tensor:
        with self.fabric.no_backward_sync(self.module, enabled=not last) if self.synced else torch.enable_grad():
            loss = self.module(loss_of, batch)
            loss.backward()
        return loss.detach()

    def step(self) -> float:
        norm = total_norm([weight.grad for weight in self.weights.values() if weight.grad is not None])
        set_clipping(self.cfg, self.optimizer, norm)
        self.optimizer.step()
        self.optimizer.zero_grad()
        return norm.item()

    def read(self, name: str, moment: str | None = None) -> Tensor:
        return self.optimizer.state[self.weights[name]][moment] if moment else self.weights[name].detach()


def write_weight(trainer: Trainer, name: str, value: Tensor, moment: str | None = None) -> None:
    trainer.read(name, moment).copy_(value)
