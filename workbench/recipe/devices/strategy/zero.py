"""DeepSpeed's ZeRO, stages 1 to 3."""

import math
import os
import warnings
from collections.abc import Iterator
from typing import Any

import deepspeed
import torch
from deepspeed.utils import safe_get_full_optimizer_state, safe_set_full_optimizer_state
from lightning.fabric import Fabric
from torch import Tensor

from ...config import Config
from ...kinds import DTYPES, Batch, Model, Work
from ..engine import Engine
from ..nvme import swapped_in
from ..optimizer import build_optimizer, group_weights
from ..zero_config import deepspeed_config
from ..zero_sums import spare_gradient_copies

# Each group gets pinned buffers, which torch rounds up to a power of two. Groups just short of one waste the least.
PINNED_NUMBERS = 2**29 - 2**16


def cut_groups(groups: list[dict[str, Any]], weights: dict[str, Tensor], most: int) -> Iterator[dict[str, Any]]:
    for group in groups:
        names, size = list[str](), 0
        for name in group["names"]:
            if names and size + weights[name].numel() > most:
                yield group | {"names": names}
                names, size = [], 0
            names.append(name)
            size += weights[name].numel()
        yield group | {"names": names}


class Trainer(Engine):
    """ZeRO shards the optimizer (stage 1), the gradients too (2), or the weights as well (3).

    The engine is ours, because Fabric's DeepSpeedStrategy never calls its step(), and so accumulates wrongly.
    """

    def __init__(self, cfg: Config, fabric: Fabric, model: Model) -> None:
        super().__init__(cfg, fabric, model)
        config, dtype = deepspeed_config(cfg, model, self.rows, self.passes), DTYPES[cfg.precision]
        self.weights = dict(model.named_parameters())
        groups = group_weights(cfg, model)
        if cfg.offload != "none" and cfg.strategy != "zero3":
            groups = list(cut_groups(groups, self.weights, PINNED_NUMBERS * fabric.world_size))
        self.optimizer = build_optimizer(cfg, groups, self.weights)
        for weight in self.weights.values():
            if weight.is_floating_point() and weight.dtype != dtype:
                # Rank 0's values are about to be sent to the others, so these need not fill their memory.
                weight.data = weight.data.to(dtype) if fabric.is_global_zero else torch.empty_like(weight, dtype=dtype)
        # DeepSpeed takes LOCAL_RANK for the GPU's index, so Fabric must stop reading the rank from there.
        local_rank, device = fabric.local_rank, fabric.device
        vars(fabric.strategy)["cluster_environment"].local_rank = lambda: local_rank
        os.environ |= {"RANK": str(fabric.global_rank), "LOCAL_RANK": str(device.index or 0)}
        deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False  # Optional, and minutes to compile.
        # DeepSpeed's calls are not ours to change, and the warnings would fill the log at every step.
        warnings.filterwarnings("ignore", r"`torch\.distributed\.\w+` is deprecated", FutureWarning)
        if cfg.strategy == "zero3":
            deepspeed.zero.Init(module=self.module, config_dict_or_path=config, dtype=dtype)
            for buffer in model.buffers():
                buffer.data = buffer.data.to(device)
        self.module = deepspeed.initialize(model=self.module, optimizer=self.optimizer, config=config)[0]
        spare_gradient_copies(self.module.optimizer, fabric.world_size)
        self.scale = getattr(self.module.optimizer, "loss_scaler", None)

    def accumulate(self, loss_of: Work, batch: Batch, last: bool) -> Tensor:
        loss = self.module(loss_of, batch)
        # DeepSpeed divides by the passes. Asked not to, it still does so under ZeRO-1 in bf16.
        self.module.backward(loss * self.passes)
        if not last:
            self.module.step()  # This only counts the pass.
        return loss.detach()

    def step(self) -> float:
        self.module.step()
        norm = self.module.get_global_grad_norm()
        return float(norm) if self.module.was_step_applied() and norm >= 0 else math.inf

    def trained(self) -> Iterator[str]:
        names = super().trained()
        names = swapped_in(self, names)
        yield from names

    def place(self, name: str) -> tuple[int, int, int]:
        """Under ZeRO-3: the flat tensor that holds this rank's share of a weight, and the share's start and size."""
        return self.module.optimizer.grad_position[self.module.optimizer.get_param_id(self.weights[name])]

    def master(self, name: str) -> Tensor:
        if self.cfg.strategy == "zero3":
            return self.module.optimizer.fp32_partitioned_groups_flat[self.place(name)[0]]
        return next(group["params"][0] for group in self.optimizer.param_groups if name in group["names"])

    def link_moments(self, name: str) -> None:
        """ZeRO-1 and 2 link their views of the moments once, when only the first group of weights has any."""
        if mapping := getattr(self.weights[name], "_hp_mapping", None):
            mapping.set_optim_state_fragment(self.master(name), self.optimizer.state[self.master(name)])

    def read(self, name: str, moment: str | None = None) -> Tensor:
        weight = self.weights[name]
        if weight.requires_grad:
            self.link_moments(name)
            return safe_get_full_optimizer_state(weight, moment)
        with deepspeed.zero.GatheredParameters(weight):
            return weight.data.to(torch.float32, copy=True)


def write_weight(trainer: Trainer, name: str, value: Tensor, moment: str | None = None) -> None:
    weight = trainer.weights[name]
    if trainer.cfg.strategy == "zero3":  # DeepSpeed's own setter fails on a weight that does not divide evenly.
        flat, (_, start, size) = trainer.master(name), trainer.place(name)
        share = value.flatten()[trainer.fabric.global_rank * size :][:size]
        (trainer.optimizer.state[flat][moment] if moment else flat.data)[start : start + len(share)].copy_(share)
    else:
        trainer.link_moments(name)
        safe_set_full_optimizer_state(weight, value, moment)
    if not moment:
        with deepspeed.zero.GatheredParameters(weight, modifier_rank=0):
            weight.data.copy_(value)
