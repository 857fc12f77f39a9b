"""How FSDP2 cuts a model into shards."""

from collections import Counter
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import CPUOffloadPolicy, MixedPrecisionPolicy, OffloadPolicy, fully_shard

from ...common import DTYPES
from ...job.config import Config
from ..layers import find_blocks
from ..placing import placed_weights


def shard_blocks(cfg: Config, root: Any, mesh: DeviceMesh, trained_dtype: torch.dtype) -> None:
    """Read the weights and shard them, one block at a time. Tied weights stay together, in the root."""
    device = torch.device("cuda", torch.cuda.current_device()) if mesh.device_type == "cuda" else torch.device("cpu")
    sent, rank = hasattr(root.model, "only_rank_zero_has_weights"), mesh.get_local_rank()
    dtype, gpu = DTYPES[cfg.precision], mesh.device_type == "cuda"
    precision = MixedPrecisionPolicy(param_dtype=dtype, reduce_dtype=torch.float32, cast_forward_inputs=False)
    offload = CPUOffloadPolicy(pin_memory=gpu) if cfg.offload == "all" else OffloadPolicy()
    blocks = find_blocks(root.model).values()
    uses = Counter(id(weight) for block in blocks for weight in block.parameters())  # Zamba's blocks share some.
    for unit in [*(block for block in blocks if all(uses[id(weight)] == 1 for weight in block.parameters())), root]:
        whole = list(placed_weights(cfg, unit, device, trained_dtype, rank, 1 if sent else mesh.size()))
        for weight in whole if sent else []:
            dist.broadcast(weight.data, 0)
        fully_shard(unit, mesh=mesh, mp_policy=precision, offload_policy=offload)
        for weight in whole:  # The job's parameter groups still refer to these, and would keep the whole model.
            weight.data = weight.data.new_empty(0)
