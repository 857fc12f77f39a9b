"""Where a step's time goes."""

import time
from functools import lru_cache
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor

PARTS = ("data", "forward", "backward", "communication", "optimizer")


class StepClock:
    """On a GPU its marks are events in the stream of work, so timing makes nothing wait."""

    def __init__(self, device: torch.device) -> None:
        self.on_gpu = device.type == "cuda"
        self.marks: list[tuple[str, Any]] = []
        self.mark("")

    def mark(self, part: str) -> None:
        """The time since the last mark went to `part`."""
        if self.on_gpu:
            moment = torch.cuda.Event(enable_timing=True)
            moment.record()
        self.marks.append((part, moment if self.on_gpu else time.monotonic()))

    def follow(self, loss: Tensor) -> Tensor:
        """Autograd calls back in order, so the backward pass is marked before a strategy waits for the gradients."""
        self.mark("forward")
        engine: Any = torch.autograd.Variable._execution_engine
        loss.register_hook(lambda _: engine.queue_callback(lambda: self.mark("backward")))
        return loss

    def seconds(self) -> dict[str, float]:
        if self.on_gpu:
            self.marks[-1][1].synchronize()
        spent = dict.fromkeys(PARTS, 0.0)
        for (_, before), (part, after) in pairwise(self.marks):
            spent[part] += before.elapsed_time(after) / 1000 if self.on_gpu else after - before
        return {f"{part}_seconds": round(seconds, 6) for part, seconds in spent.items()}


@lru_cache(maxsize=1)
def gpu_utilization(device: torch.device, second: int) -> float | None:
    """The share of the time in which the GPU ran any kernel. The driver is asked only once for each `second`."""
    try:
        return torch.cuda.utilization(device) / 100 if device.type == "cuda" else None
    except Exception:  # noqa: BLE001, RUF100 - some drivers and containers do not tell, and the run must go on
        return None
