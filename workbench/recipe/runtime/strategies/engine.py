"""What every strategy has in common."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from itertools import chain
from typing import Any, TypeAlias

import torch
import torch.distributed as dist
from lightning.fabric import Fabric
from torch import Tensor, nn

from ...choices import chosen
from ...common import DTYPES, Batch, Model
from ...job.config import Config
from ..layers import cast_position_tables, keep_quantized_layout
from ..signals import heartbeat
from ..sizes import largest_micro_batch

Work: TypeAlias = Callable[[Batch], Tensor]


class Root(nn.Module):
    """Runs any function of the model inside one `forward`, which is where a strategy syncs and gathers weights."""

    def __init__(self, model: Model) -> None:
        super().__init__()
        self.model = model

    def forward(self, work: Work, batch: Batch) -> Tensor:
        return work(batch)


class Engine:
    """The model on its devices."""

    def __init__(self, cfg: Config, fabric: Fabric, model: Model) -> None:
        self.cfg, self.fabric, self.model = cfg, fabric, model
        self.module: Any = Root(model).train()  # from_pretrained leaves dropout off.
        cast_position_tables(model, DTYPES[cfg.precision])
        if chosen.quantized:
            keep_quantized_layout(model)
        if chosen.strategy in ("ddp", "ddp_mixed") and chosen.pretrained and not chosen.full_tuning:
            # Every rank reads the frozen weights, so DDP need not send them out. If the private name goes, it does.
            frozen = [name for name, weight in self.module.named_parameters() if not weight.requires_grad]
            vars(self.module)["_ddp_params_and_buffers_to_ignore"] = frozen
        share = cfg.batch_size // fabric.world_size
        self.micro_batch_size = largest_micro_batch(share, cfg.micro_batch_size)
        self.accumulation_steps = share // self.micro_batch_size

    def gather(self, tensor: Tensor) -> Tensor:
        """Every rank's tensor, stacked by rank."""
        if self.fabric.world_size == 1:
            return tensor[None]
        parts = [torch.empty_like(tensor.contiguous()) for _ in range(self.fabric.world_size)]
        dist.all_gather(parts, tensor.contiguous())
        return torch.stack(parts)


class TrainingEngine(Engine, ABC):
    """The model and its optimizer on their devices."""

    weights: dict[str, Any]
    optimizer: torch.optim.Optimizer
    loss_scale: Any = None

    def forward(self, work: Work, batch: Batch, last: bool) -> Tensor:
        """`last` says whether this is the step's last micro-batch."""
        return self.module(work, batch)

    @abstractmethod
    def backward(self, loss: Tensor, last: bool) -> None:
        """Add the loss's gradient to the step's."""

    @abstractmethod
    def step(self, clip: float) -> float:
        """Make the update, unless the gradient is not finite. Returns its norm before clipping."""

    def trained(self) -> Iterator[str]:
        """The trained weights' names. The methods below may be used on each one while it is the current one."""
        return (name for name, weight in self.weights.items() if weight.requires_grad)

    def master(self, name: str) -> Tensor:
        """The tensor through which the optimizer updates this weight."""
        return self.weights[name]

    @abstractmethod
    def read(self, name: str, key: str | None = None) -> Tensor:
        """A whole weight, in fp32 unless it trains in bf16; or, by its key, a whole tensor of its optimizer state."""

    @abstractmethod
    def write(self, name: str, value: Tensor, key: str | None = None) -> None:
        """Set what `read` gives. `value` may be on any device."""

    def whole_weights(self, *, trained_only: bool) -> Iterator[tuple[str, Tensor]]:
        """Gathered one at a time, the trained ones first. Every rank must run through it, and only rank 0 gets any."""
        frozen = [name for name, weight in self.weights.items() if not (weight.requires_grad or trained_only)]
        for name in chain(self.trained(), frozen):
            value = self.read(name)
            heartbeat.set()
            if self.fabric.is_global_zero:
                yield name, value.to("cpu", copy=True)
