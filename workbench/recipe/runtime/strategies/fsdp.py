"""FSDP2."""

import math

import torch
import torch.distributed as dist
from lightning.fabric import Fabric
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Shard

from ...choices import chosen
from ...common import Group, Model
from ...job.config import Config
from .adamw_8bit import local_part
from .engine import TrainingEngine
from .loss_scale import LossScale
from .optimizers import OptimizerBuilder, checked_optimizer, clip_and_step, is_fused_adamw, total_norm
from .sharding import shard_blocks


def require_dtensor_support(cfg: Config, make: OptimizerBuilder, groups: list[Group], mesh: DeviceMesh) -> None:
    """FSDP's weights are DTensors, which lack some operations, such as the masked assignment in Rprop."""
    weights = [DTensor.from_local(torch.ones(8, 6), mesh, [Shard(0)]).requires_grad_() for _ in groups]
    optimizer = make(cfg, [group | {"params": [weight]} for group, weight in zip(groups, weights, strict=True)])
    for weight in weights:
        weight.grad = torch.ones_like(weight)
    try:
        optimizer.step()
    except RuntimeError as error:
        fix = "Export the script with the strategy ddp or a ZeRO stage, or choose another optimizer."
        raise ValueError(f"{type(optimizer).__name__} uses an operation that FSDP's weights lack. {fix}") from error


class Strategy(TrainingEngine):
    """FSDP: each device holds a shard of the weights, and gathers a block only while that block runs."""

    def __init__(self, cfg: Config, fabric: Fabric, model: Model, make: OptimizerBuilder, groups: list[Group]) -> None:
        super().__init__(cfg, fabric, model)
        assert dist.group.WORLD
        mesh = DeviceMesh.from_group(dist.group.WORLD, fabric.device.type)
        shard_blocks(cfg, self.module, mesh, torch.bfloat16 if chosen.adamw_8bit else torch.float32)
        self.weights = dict(model.named_parameters())
        self.optimizer = checked_optimizer(self, make, groups, self.weights, sharded=True)
        if not chosen.adamw_8bit and not is_fused_adamw(self.optimizer):
            require_dtensor_support(cfg, make, groups, mesh)
        self.loss_scale = LossScale(cfg)

    def backward(self, loss: Tensor, last: bool) -> None:
        """Every micro-batch syncs: holding the gradients back would keep them whole on each device."""
        (loss * self.loss_scale.cur_scale).backward()

    def step(self, clip: float) -> float:
        """The host clips, since a factor that is still on its way from the GPU would race with offloaded shards."""
        shards = [weight.grad.to_local() for weight in self.weights.values() if weight.grad is not None]
        norm = self.gather(total_norm(shards).to(self.fabric.device)).norm().item() / self.loss_scale.cur_scale
        clip_and_step(self.optimizer, shards, norm, clip, self.loss_scale.cur_scale)
        self.optimizer.zero_grad()
        self.loss_scale.update(norm)
        return norm

    def shard(self, name: str, key: str | None) -> Tensor:
        """This rank's rows of a weight, or of a tensor of its optimizer state."""
        tensor = self.optimizer.state[self.weights[name]][key] if key else self.weights[name].detach()
        return local_part(tensor) if chosen.adamw_8bit else tensor.to_local()

    def read(self, name: str, key: str | None = None) -> Tensor:
        # An evaluation leaves the root gathered, and saving would then reshard it on rank 0 alone.
        self.module.reshard()
        rows, local = len(self.weights[name]), self.shard(name, key).to(self.fabric.device)
        missing = math.ceil(rows / self.fabric.world_size) - len(local)  # The last shards may be shorter.
        shards = self.gather(torch.cat([local, local.new_zeros(missing, *local.shape[1:])]))
        return shards.flatten(0, 1)[:rows] if chosen.adamw_8bit else shards.flatten(0, 1)[:rows].float()

    def write(self, name: str, value: Tensor, key: str | None = None) -> None:
        self.module.reshard()  # An evaluation leaves the root's old weights gathered.
        local = self.shard(name, key)
        start = self.fabric.global_rank * math.ceil(len(value) / self.fabric.world_size)
        local.copy_(value[start : start + len(local)])
