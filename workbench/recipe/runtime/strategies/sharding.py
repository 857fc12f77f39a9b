"""How FSDP2 cuts a model into shards."""

from collections import Counter
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import CPUOffloadPolicy, MixedPrecisionPolicy, OffloadPolicy, fully_shard
from torch.distributed.tensor import DTensor

from ...common import DTYPES
from ...job.config import Config
from ..layers import find_blocks


def shard_blocks(cfg: Config, root: Any, mesh: DeviceMesh, trained_dtype: torch.dtype) -> None:
    """Send out rank 0's weights and shard them, one block at a time. Tied weights stay together, in the root."""
    dtype, gpu = DTYPES[cfg.precision], mesh.device_type == "cuda"
    precision = MixedPrecisionPolicy(param_dtype=dtype, reduce_dtype=torch.float32, cast_forward_inputs=False)
    offload = CPUOffloadPolicy(pin_memory=gpu) if cfg.offload == "all" else OffloadPolicy()
    blocks = find_blocks(root.model).values()
    uses = Counter(id(weight) for block in blocks for weight in block.parameters())  # Zamba's blocks share some.
    for unit in [*(block for block in blocks if all(uses[id(weight)] == 1 for weight in block.parameters())), root]:
        for weight in unit.parameters():
            if not isinstance(weight, DTensor):
                weight.data = weight.data.to(mesh.device_type, trained_dtype if weight.requires_grad else dtype)
                dist.broadcast(weight.data, 0)
        fully_shard(unit, mesh=mesh, mp_policy=precision, offload_policy=offload)
