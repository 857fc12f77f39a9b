"""Which checkpoints a run has."""

import contextlib
import json
from pathlib import Path
from typing import Any

from ..config import Config

State = dict[str, Any]  # A checkpoint's state.json.


def checkpoint_folder(cfg: Config, step: int) -> Path:
    return Path(cfg.out, "checkpoints", f"step-{step}")


def whole_checkpoints(cfg: Config) -> list[State]:
    """Newest first. One that has since lost a file, or a part of one, is passed over."""
    states = []
    for folder in Path(cfg.out, "checkpoints").glob("step-*"):
        with contextlib.suppress(OSError, ValueError, KeyError):
            state = json.loads((folder / "state.json").read_bytes())
            if state["format"] > 1:
                raise SystemExit(f"A newer script wrote {folder}. Resume with that one.")
            intact = all((folder / name).stat().st_size == size for name, size in state["files"].items())
            if intact and folder == checkpoint_folder(cfg, state["step"]):
                states.append(state)
    return sorted(states, key=lambda state: -state["step"])
