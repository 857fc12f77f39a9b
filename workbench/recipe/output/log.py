"""The run's record: events.jsonl for programs, and the same in words for people."""

import contextlib
import json
import math
import shutil
import time
from pathlib import Path
from typing import Any

from lightning.fabric import Fabric

from ..config import Config
from .tracking import track


class Log:
    """Appends to events.jsonl, which the workbench's monitor follows, and prints the same for people."""

    def __init__(self, cfg: Config, fabric: Fabric, step: int) -> None:
        self.fabric, self.step = fabric, step
        self.path = Path(cfg.out, "events.jsonl")
        self.path.parent.mkdir(parents=True, exist_ok=True)
        self.path.with_name("error.txt").unlink(missing_ok=True)
        shutil.rmtree(self.path.with_name("stacks"), ignore_errors=True)
        fabric.barrier()

    def __call__(self, event: str, **values: Any) -> None:
        if self.fabric.is_global_zero:
            self.write(event, **values)
            track(self.fabric, event, values)

    def write(self, event: str, **values: Any) -> None:
        rounded = {key: f"{value:.4g}" for key, value in values.items() if isinstance(value, float)}
        shown = [f"{key}={value}" for key, value in (values | rounded).items() if isinstance(value, str | int)]
        shown = [pair for pair in shown if "_seconds=" not in pair] if event == "step" else [event, *shown]
        print(values.get("message") or " ".join(shown), flush=True)
        # JSON has no NaN.
        values |= {key: None for key, value in values.items() if isinstance(value, float) and not math.isfinite(value)}
        with self.path.open("a") as file:
            file.write(json.dumps({"event": event, "time": time.time(), **values}) + "\n")

    def fail(self, error: str, trace: str, stacks: list[str]) -> None:
        """Of the ranks that share a disk, the first to come writes. A full disk must not hide the error."""
        with contextlib.suppress(OSError), self.path.with_name("error.txt").open("x") as file:
            file.write(trace)
            file.flush()
            for rank, stack in enumerate(stacks):
                self.path.with_name("stacks").mkdir(exist_ok=True)
                (self.path.with_name("stacks") / f"rank-{rank}.txt").write_text(stack)
            self.write("end", step=self.step, status="failed", error=error)
