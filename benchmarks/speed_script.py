"""Runs an exported script for speed.py, which sends the job on the standard input."""

import importlib
import json
import sys
from pathlib import Path
from typing import Any

import datasets  # noqa: F401 - imported while the device is another's
import lightning.fabric  # noqa: F401
import peft  # noqa: F401


def train(script: str, out: str, steps: int, trace: bool) -> None:
    """The script is as it was exported from its first step to its last. It starts sooner, and saves nothing."""
    sys.path.insert(0, str(Path(script).parent))  # torch.compile looks a function's module up by its name.
    code = vars(importlib.import_module(Path(script).stem))
    load_model, seed_dropout = code["Runtime"].load_model, code["seed_dropout"]

    def load_on_device(run: Any, build: Any) -> Any:
        with run.fabric.device:
            return load_model(run, build)

    def trace_after_steps(cfg: Any, step: int, rank: int) -> None:
        if step == steps + 1:
            Path(out, "profile-requested").touch()
        seed_dropout(cfg, step, rank)

    code["Runtime"].load_model = load_on_device
    code.update(seed_dropout=trace_after_steps, save_model=lambda *_: None)
    sys.argv = [script, "--out", out, "--max-steps", str(steps + 2 * trace)]
    code["main"](code["train"])


if __name__ == "__main__" and (job := sys.stdin.read()):
    train(**json.loads(job))
