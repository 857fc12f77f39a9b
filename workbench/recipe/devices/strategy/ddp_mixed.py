"""DDP in 16 bits."""

from functools import partial

import torch
from lightning.fabric import Fabric
from torch import Tensor

from ...config import Config
from ...kinds import DTYPES, Batch, Model, Work
from ..engine import Engine
from ..optimizer import build_optimizer, group_weights
from .large_update import update_large_weights
from .loss_scale import LossScale
from .update import set_clipping, total_norm


def add_gradient(master: Tensor, weight: Tensor) -> None:
    if weight.grad is not None:
        master.grad = weight.grad.float() if master.grad is None else master.grad.add_(weight.grad)
        weight.grad = None


class Trainer(Engine):
    """DDP on 16-bit weights. The optimizer updates an fp32 master of each, so that small updates are not lost."""

    def __init__(self, cfg: Config, fabric: Fabric, model: Model) -> None:
        super().__init__(cfg, fabric, model)
        self.module.to(fabric.device)
        self.weights = dict(model.named_parameters())
        self.masters = {name: weight.data.float() for name, weight in self.weights.items() if weight.requires_grad}
        for weight in self.weights.values():
            if weight.is_floating_point():  # Buffers, such as rotary frequencies, must stay in fp32.
                weight.data = weight.data.to(DTYPES[cfg.precision])
        self.pairs = [(self.weights[name], master) for name, master in self.masters.items()]
        # One sum in 16 bits rounds no more than each gradient is rounded already. Many would, so those are in fp32.
        self.synced, self.wide_sum = fabric.world_size > 1, self.passes > 2
        if self.synced:
            self.module = fabric.setup_module(self.module)
        elif self.wide_sum:  # With no DDP to read them, gradients can join the sum at once, and never pile up.
            for weight, master in self.pairs:
                weight.register_post_accumulate_grad_hook(partial(add_gradient, master))
        self.optimizer = build_optimizer(cfg, group_weights(cfg, model), self.masters)
        self.scale = LossScale(cfg)

    def accumulate(self, loss_of: Work, batch: Batch, last: bool) -> Tensor:
        """DDP averages only what the model holds, so an fp32 sum goes back there for the last pass."""
        for weight, master in self.pairs:
            if last and self.synced and master.grad is not None:
                weight.grad, master.grad = master.grad.to(weight.dtype), None
        with self.fabric.no_backward_sync(self.module, enabled=not last) if self.synced else torch.enable_grad():
            loss = self.module(loss_of, batch)
            (loss * self.scale.cur_scale).backward()
        if self.synced and self.wide_sum and not last:
            for weight, master in self.pairs:
                add_gradient(master, weight)
        return loss.detach()

    def step(self) -> float:
        norm = total_norm([holder.grad for pair in self.pairs for holder in pair if holder.grad is not None])
        norm = set_clipping(self.cfg, self.optimizer, norm, self.scale.cur_scale)
        update_large_weights(self.optimizer, self.weights)
        for weight, master in self.pairs:
            add_gradient(master, weight)
        self.optimizer.step()
        if updated := [(weight.data, master) for weight, master in self.pairs if master.grad is not None]:
            torch._foreach_copy_([weight for weight, _ in updated], [master for _, master in updated])
        self.optimizer.zero_grad()
        self.scale.update(found := norm.item())
        return found

    def master(self, name: str) -> Tensor:
        return self.masters[name]

    def read(self, name: str, moment: str | None = None) -> Tensor:
        if moment:
            return self.optimizer.state[self.masters[name]][moment]
        return self.masters.get(name, self.weights[name].data).float()


def write_weight(trainer: Trainer, name: str, value: Tensor, moment: str | None = None) -> None:
    trainer.read(name, moment).copy_(value)
    if not moment:
        trainer.weights[name].data.copy_(value)
