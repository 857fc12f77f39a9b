"""What every strategy offers the training loop."""

from collections.abc import Iterator
from typing import Any

import torch
import torch.distributed as dist
from lightning.fabric import Fabric
from torch import Tensor, nn

from ..config import Config
from ..kinds import DTYPES, Batch, Model, Work
from ..model.tables import narrow_tables


class Root(nn.Module):
    """Runs any function of the model inside one `forward`, which is where a strategy syncs and gathers weights."""

    def __init__(self, model: Model) -> None:
        super().__init__()
        self.model = model

    def forward(self, work: Work, batch: Batch) -> Tensor:
        return work(self.model, batch)


class Engine:
    """The model on its devices."""

    weights: dict[str, Any]

    def __init__(self, cfg: Config, fabric: Fabric, model: Model) -> None:
        self.cfg, self.fabric, self.model = cfg, fabric, model
        self.module: Any = Root(model).train()  # from_pretrained leaves dropout off.
        narrow_tables(model, DTYPES[cfg.precision])
        share = cfg.batch_size // fabric.world_size
        self.rows = max(rows for rows in range(1, cfg.micro_batch_size + 1) if share % rows == 0)
        self.passes = share // self.rows

    def trained(self) -> Iterator[str]:
        return (name for name, weight in self.weights.items() if weight.requires_grad)

    def master(self, name: str) -> Tensor:
        """The tensor through which the optimizer updates this weight."""
        return self.weights[name]

    def gather(self, tensor: Tensor) -> Tensor:
        """Every rank's tensor, stacked by rank."""
        if self.fabric.world_size == 1:
            return tensor[None]
        parts = [torch.empty_like(tensor.contiguous()) for _ in range(self.fabric.world_size)]
        dist.all_gather(parts, tensor.contiguous())
        return torch.stack(parts)
