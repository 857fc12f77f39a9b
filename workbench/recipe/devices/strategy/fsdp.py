"""FSDP2."""

import math
from typing import Any

import torch
import torch.distributed as dist
from lightning.fabric import Fabric
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import CPUOffloadPolicy, MixedPrecisionPolicy, OffloadPolicy, fully_shard
from torch.distributed.tensor import DTensor

from ...config import Config
from ...kinds import DTYPES, Batch, Model, Work
from ...model.blocks import find_blocks
from ..engine import Engine
from ..optimizer import build_optimizer, group_weights
from .loss_scale import LossScale
from .update import total_norm


def shard(cfg: Config, root: Any, mesh: DeviceMesh) -> None:
    """Send out rank 0's weights and shard them, one block at a time. Tied weights stay together, in the root."""
    dtype, gpu = DTYPES[cfg.precision], mesh.device_type == "cuda"
    precision = MixedPrecisionPolicy(param_dtype=dtype, reduce_dtype=torch.float32, cast_forward_inputs=False)
    offload = CPUOffloadPolicy(pin_memory=gpu) if cfg.offload == "all" else OffloadPolicy()
    for unit in [*find_blocks(root.model).values(), root]:
        for weight in unit.parameters():
            if not isinstance(weight, DTensor):
                weight.data = weight.data.to(mesh.device_type, torch.float32 if weight.requires_grad else dtype)
                dist.broadcast(weight.data, 0)
        fully_shard(unit, mesh=mesh, mp_policy=precision, offload_policy=offload)


class Trainer(Engine):
    """FSDP: each device holds a share of the fp32 weights, and gathers a block only while it runs."""

    def __init__(self, cfg: Config, fabric: Fabric, model: Model) -> None:
        super().__init__(cfg, fabric, model)
        groups = group_weights(cfg, model)
        assert dist.group.WORLD
        shard(cfg, self.module, DeviceMesh.from_group(dist.group.WORLD, fabric.device.type))
        self.weights = dict(model.named_parameters())
        self.optimizer = build_optimizer(cfg, groups, self.weights)
        self.scale = LossScale(cfg)

    def accumulate(self, loss_of: Work, batch: Batch, last: bool) -> Tensor:
        """Every pass syncs: holding the gradients back would keep them whole on each device."""
        loss = self.module(loss_of, batch)
        (loss * self.scale.cur_scale).backward()
        return loss.detach()

    def step(self) -> float:
        """The host clips, since a factor that is still on its way from the GPU would race with offloaded shards."""
        shards = [weight.grad.to_local() for weight in self.weights.values() if weight.grad is not None]
        norm = self.gather(total_norm(shards).to(self.fabric.device)).norm().item() / self.scale.cur_scale
        if math.isfinite(norm):
            factor = (self.cfg.clip / (norm + 1e-6) if 0 < self.cfg.clip < norm else 1) / self.scale.cur_scale
            if factor != 1:
                torch._foreach_mul_(shards, factor)
            self.optimizer.step()
        self.optimizer.zero_grad()
        self.scale.update(norm)
        return norm

    def sharded(self, name: str, moment: str | None) -> DTensor:
        return self.optimizer.state[self.weights[name]][moment] if moment else self.weights[name].detach()

    def read(self, name: str, moment: str | None = None) -> Tensor:
        weight = self.sharded(name, moment)
        local = weight.to_local().to(self.fabric.device)
        missing = math.ceil(len(weight) / self.fabric.world_size) - len(local)  # The last shards may be shorter.
        shares = self.gather(torch.cat([local, local.new_zeros(missing, *local.shape[1:])]))
        return shares.flatten(0, 1)[: len(weight)].float()


def write_weight(trainer: Trainer, name: str, value: Tensor, moment: str | None = None) -> None:
    trainer.module.reshard()  # An evaluation leaves the root's old weights gathered.
    local = trainer.sharded(name, moment).to_local()
    start = trainer.fabric.global_rank * math.ceil(len(value) / trainer.fabric.world_size)
    local.copy_(value[start : start + len(local)])
