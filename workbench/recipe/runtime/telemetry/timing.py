"""Where a step's time goes."""

import contextlib
import threading
import time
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

    def follow(self, loss: Tensor) -> None:
        """Autograd calls back in order, so the backward pass is marked before a strategy waits for the gradients."""
        self.mark("forward")
        engine: Any = torch.autograd.Variable._execution_engine
        loss.register_hook(lambda _: engine.queue_callback(lambda: self.mark("backward")))

    def seconds(self) -> dict[str, float]:
        if self.on_gpu:
            self.marks[-1][1].synchronize()
        spent = dict.fromkeys(PARTS, 0.0)
        for (_, before), (part, after) in pairwise(self.marks):
            spent[part] += before.elapsed_time(after) / 1000 if self.on_gpu else after - before
        return {f"{part}_seconds": round(seconds, 6) for part, seconds in spent.items()}


class Utilization:
    """The share of the time in which the GPU ran any kernel. The driver tells only of the last moment."""

    def __init__(self, device: torch.device) -> None:
        self.samples: list[int] = []
        self.share: float | None = None
        if device.type == "cuda":
            threading.Thread(target=self.poll, args=[device], daemon=True).start()

    def poll(self, device: torch.device) -> None:
        with contextlib.suppress(Exception):  # Some drivers and containers do not tell, and the run must go on.
            while True:
                percent = torch.cuda.utilization(device)
                self.samples.append(percent)
                time.sleep(0.5)

    def since_last_asked(self) -> float | None:
        if self.samples:
            samples, self.samples = self.samples, []
            self.share = sum(samples) / len(samples) / 100
        return self.share
