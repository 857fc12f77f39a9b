"""One optimizer step, and what is measured of it."""

import math
import time
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

import psutil
import torch
import torch.distributed as dist
from torch import Tensor

from ..choices import chosen
from ..common import Batch, Metrics
from .batching import to_device
from .cuda_graphs import GraphedForward
from .strategies.engine import Engine
from .telemetry.timing import StepClock


class Step:
    """The loop reads `number`, which counts from 1, `total` and `micro_batches`. The rest is the runtime's."""

    def __init__(self, number: int, total: int, batches: list[Batch], device: torch.device) -> None:
        self.number, self.total, self.batches, self.device = number, total, batches, device
        self.started, self.clock = time.monotonic(), StepClock(device)
        self.lr = 0.0
        self.counts: list[float] = []  # This rank's tokens, its tokens with padding, and its FLOPs.
        self.restart()

    def restart(self) -> None:
        self.loss_sum = torch.zeros((), dtype=torch.float64, device=self.device)
        self.forward_calls = self.backward_calls = 0
        self.grad_norm: float | None = None  # The update sets it.
        self.logged: dict[str, list[Tensor]] = defaultdict(list)

    @property
    def micro_batches(self) -> Iterator[Batch]:
        """This rank's share of the global batch, on its device."""
        for batch in self.batches:
            placed = to_device(batch, self.device)
            self.clock.mark("data")
            yield placed

    @property
    def updated(self) -> bool:
        """False if the gradient was not finite, in which case no weight has changed."""
        if self.grad_norm is None:
            raise RuntimeError("The training loop must call run.update once in every step.")
        return math.isfinite(self.grad_norm)

    def settle(self, engine: Engine, request: int, age: float) -> tuple[dict[str, Any], int, float]:
        """The step's figures over all ranks, their strongest request, and the longest that any has been training."""
        mine = [self.loss_sum.item(), *self.counts, peak_memory(self.device), request, age, len(self.logged)]
        by_rank = engine.gather(torch.tensor(mine, dtype=torch.float64, device=self.device))
        losses, tokens, padded, flops, memory, asked, ages, logged = by_rank.T.cpu()
        if engine.fabric.world_size > 1:
            self.clock.mark("communication")  # This was the wait for the slowest rank.
        seconds = time.monotonic() - self.started
        figures = {
            "step": self.number, "loss": losses.mean().item(), "grad_norm": self.grad_norm, "learning_rate": self.lr,
            "tokens_per_second": tokens.sum().item() / seconds, "tflops": flops.mean().item() / seconds / 1e12,
            "mfu": None, "memory": memory.long().tolist(), "seconds": seconds,
            "padding": 1 - (tokens.sum() / padded.sum()).item(), "utilization": None, **self.clock.seconds(),
        }  # fmt: skip
        own = self.mean_logged() if logged.any() else {}
        if taken := own.keys() & {"event", "time", *figures}:
            raise ValueError(f"Every step already logs {min(taken)!r}. Give your metric another name in run.log.")
        return figures | own, int(asked.max()), ages.max().item()

    def mean_logged(self) -> Metrics:
        """The mean of all the numbers that were logged under each name, on whichever ranks."""
        by_rank: list[Any] = [None] * dist.get_world_size()
        dist.all_gather_object(
            by_rank, {name: torch.cat([t.cpu() for t in parts]) for name, parts in self.logged.items()}
        )
        names = dict.fromkeys(name for logged in by_rank for name in logged)
        return {name: torch.cat([logged[name] for logged in by_rank if name in logged]).mean().item() for name in names}


def peak_memory(device: torch.device) -> int:
    if device.type == "cpu":
        return psutil.Process().memory_info().rss
    peak = torch.cuda.max_memory_allocated(device)
    if chosen.cuda_graphs:
        peak += GraphedForward.held
    torch.cuda.reset_peak_memory_stats(device)
    return peak
