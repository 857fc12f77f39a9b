"""FSDP2."""

from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from lightning.fabric import Fabric
from lightning.fabric.strategies import ModelParallelStrategy
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import CPUOffloadPolicy, MixedPrecisionPolicy, OffloadPolicy, fully_shard
from torch.distributed.tensor import DTensor

from ...config import Config
from ...kinds import DTYPES, Batch, Model, Work
from ...model.blocks import find_blocks
from ..engine import Engine
from ..optimizer import build_optimizer, group_weights
from .scaled_step import scaled_step


def shard(cfg: Config, root: Any, mesh: DeviceMesh) -> Any:
    """Send out rank 0's weights and shard them, one block at a time. Tied weights stay together, in the root."""
    dtype, gpu = DTYPES[cfg.precision], mesh.device_type == "cuda"
    precision = MixedPrecisionPolicy(param_dtype=dtype, reduce_dtype=torch.float32, cast_forward_inputs=False)
    offload = CPUOffloadPolicy(pin_memory=gpu) if cfg.offload == "all" else OffloadPolicy()
    for unit in [*find_blocks(root.model).values(), root]:
        for weight in unit.parameters():
            if not isinstance(weight, DTensor):
                weight.data = weight.data.to(mesh.device_type, torch.float32 if weight.requires_grad else dtype)
                dist.broadcast(weight.data, 0)
        fully_shard(unit, mesh=mesh["data_parallel"], mp_policy=precision, offload_policy=offload)
    return root


def build_strategy(cfg: Config, world_size: int, **options: Any) -> ModelParallelStrategy:
    # Left to its defaults, this strategy would neither shard nor sync.
    return ModelParallelStrategy(partial(shard, cfg), data_parallel_size=world_size, tensor_parallel_size=1, **options)


class Trainer(Engine):
    """FSDP: each device holds a share of the fp32 weights, and gathers a block only while it runs."""

    def __init__(self, cfg: Config, fabric: Fabric, model: Model) -> None:
        super().__init__(cfg, fabric, model)
        groups = group_weights(cfg, model)
        self.module = fabric.setup_module(self.module, move_to_device=False)
        self.weights = dict(model.named_parameters())
        self.optimizer = build_optimizer(groups, self.weights)
        self.scaler = torch.GradScaler(fabric.device.type, enabled=cfg.precision == "fp16")

    def accumulate(self, loss_of: Work, batch: Batch, last: bool) -> Tensor:
        """Every pass syncs: holding the gradients back would keep them whole on each device."""
        loss = self.module(loss_of, batch)
        self.scaler.scale(loss).backward()
        return loss.detach()

    def step(self) -> float:
        return scaled_step(self.cfg, self.optimizer, self.scaler, self.weights.values())

    def read(self, name: str) -> Tensor:
        return self.weights[name].detach().to(self.fabric.device).full_tensor().float()


def write_weight(trainer: Trainer, name: str, value: Tensor) -> None:
    trainer.module.module.reshard()  # An evaluation leaves the root's old weights gathered.
    local = trainer.weights[name].detach().to_local()
    start = trainer.fabric.global_rank * -(-len(value) // trainer.fabric.world_size)
    local.copy_(value[start : start + len(local)])
