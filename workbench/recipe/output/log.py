"""The run's record: events.jsonl for programs, and the same in words for people."""

import contextlib
import json
import math
import time
import traceback
from pathlib import Path
from typing import Any

from lightning.fabric import Fabric

from ..config import Config
from .tracking import track


class Log:
    """Appends to events.jsonl, which the workbench's monitor follows, and prints the same for people."""

    def __init__(self, cfg: Config, fabric: Fabric) -> None:
        self.fabric = fabric
        self.path = Path(cfg.out, "events.jsonl")
        self.step = 0
        if self.path.exists() and '"event": "start"' in self.path.read_text():
            raise SystemExit(f"{cfg.out} already holds a run. Choose another folder with --out.")
        self.path.parent.mkdir(parents=True, exist_ok=True)
        self.path.with_name("error.txt").unlink(missing_ok=True)
        fabric.barrier()

    def __call__(self, event: str, **values: Any) -> None:
        if self.fabric.is_global_zero:
            self.write(event, **values)
            track(self.fabric, event, values)

    def write(self, event: str, **values: Any) -> None:
        rounded = {key: f"{value:.4g}" for key, value in values.items() if isinstance(value, float)}
        shown = [f"{key}={value}" for key, value in (values | rounded).items() if isinstance(value, str | int)]
        print(values.get("message") or " ".join(shown if event == "step" else [event, *shown]), flush=True)
        # JSON has no NaN.
        values |= {key: None for key, value in values.items() if isinstance(value, float) and not math.isfinite(value)}
        with self.path.open("a") as file:
            file.write(json.dumps({"event": event, "time": time.time(), **values}) + "\n")

    def fail(self, error: Exception) -> None:
        """Only the first rank to fail is heard: the others then fail merely for its absence."""
        with contextlib.suppress(FileExistsError), self.path.with_name("error.txt").open("x") as file:
            file.write(traceback.format_exc())
            self.write("end", step=self.step, status="failed", error=f"{type(error).__name__}: {error}")
