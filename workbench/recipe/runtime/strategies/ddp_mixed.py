"""DDP in mixed precision."""

from contextlib import nullcontext
from functools import partial

import torch
from lightning.fabric import Fabric
from torch import Tensor

from ...choices import chosen
from ...common import DTYPES, Batch, Group, Model
from ...job.config import Config
from ..placing import place_weights
from ..sizes import sums_gradients_in_fp32
from .engine import TrainingEngine, Work
from .large_update import update_large_weights
from .loss_scale import LossScale
from .optimizers import OptimizerBuilder, checked_optimizer, clip_and_step, clip_in_kernel, is_fused_adamw, total_norm


def add_gradient(master: Tensor, weight: Tensor) -> None:
    if weight.grad is not None:
        master.grad = weight.grad.float() if master.grad is None else master.grad.add_(weight.grad)
        weight.grad = None


class Strategy(TrainingEngine):
    """DDP on 16-bit weights. The optimizer updates fp32 master weights, so that small updates are not lost."""

    def __init__(self, cfg: Config, fabric: Fabric, model: Model, make: OptimizerBuilder, groups: list[Group]) -> None:
        super().__init__(cfg, fabric, model)
        place_weights(cfg, model, fabric.device, torch.float32)
        self.module.to(fabric.device)
        self.weights = dict(model.named_parameters())
        self.masters = {name: weight.data.float() for name, weight in self.weights.items() if weight.requires_grad}
        for weight in self.weights.values():
            if weight.is_floating_point():  # Buffers, such as rotary frequencies, must stay in fp32.
                weight.data = weight.data.to(DTYPES[cfg.precision])
        self.pairs = [(self.weights[name], master) for name, master in self.masters.items()]
        self.synced, self.fp32_sum = fabric.world_size > 1, sums_gradients_in_fp32(self.accumulation_steps)
        if self.synced:
            self.module = fabric.setup_module(self.module)
        elif self.fp32_sum:  # With no DDP to read them, gradients can join the sum at once, and never pile up.
            for weight, master in self.pairs:
                weight.register_post_accumulate_grad_hook(partial(add_gradient, master))
        self.optimizer = checked_optimizer(self, make, groups, self.masters, sharded=False)
        self.loss_scale = LossScale(cfg)

    def forward(self, work: Work, batch: Batch, last: bool) -> Tensor:
        """DDP averages only the gradients that the model holds, so an fp32 sum goes back there for the last time."""
        for weight, master in self.pairs:
            if last and self.synced and master.grad is not None:
                weight.grad, master.grad = master.grad.to(weight.dtype), None
        with self.fabric.no_backward_sync(self.module) if self.synced and not last else nullcontext():
            return self.module(work, batch)

    def backward(self, loss: Tensor, last: bool) -> None:
        (loss * self.loss_scale.cur_scale).backward()
        if self.synced and self.fp32_sum and not last:
            for weight, master in self.pairs:
                add_gradient(master, weight)

    def step(self, clip: float) -> float:
        scale, fused = self.loss_scale.cur_scale, is_fused_adamw(self.optimizer)
        norm = total_norm([holder.grad for pair in self.pairs for holder in pair if holder.grad is not None]) / scale
        if fused:
            clip_in_kernel(self.optimizer, norm, clip, scale)
            if chosen.compiled_blocks:
                update_large_weights(self.optimizer, self.weights)
        for weight, master in self.pairs:
            add_gradient(master, weight)
        if fused:
            self.optimizer.step()
        else:
            gradients = [master.grad for _, master in self.pairs if master.grad is not None]
            clip_and_step(self.optimizer, gradients, norm.item(), clip, scale)
        if updated := [(weight.data, master) for weight, master in self.pairs if master.grad is not None]:
            torch._foreach_copy_([weight for weight, _ in updated], [master for _, master in updated])
        self.optimizer.zero_grad()
        self.loss_scale.update(found := norm.item())
        return found

    def master(self, name: str) -> Tensor:
        return self.masters[name]

    def read(self, name: str, key: str | None = None) -> Tensor:
        if key:
            return self.optimizer.state[self.masters[name]][key]
        return self.masters.get(name, self.weights[name].data).float()

    def write(self, name: str, value: Tensor, key: str | None = None) -> None:
        self.read(name, key).copy_(value)
        if not key:
            self.weights[name].data.copy_(value)
