"""What must stay as it was for a run to go on."""

import hashlib
import json
from dataclasses import asdict
from typing import Any

from datasets import Dataset

from ..config import Config
from ..output.card import JOB
from .listing import State

# These leave the result as it is. The data may move, since the rows themselves are compared.
MAY_CHANGE = [
    "out", "resume", "train", "validation", "test", "dialects", "strategy", "offload", "devices", "nodes",
    "micro_batch_size", "nvme_path", "checkpoint_every", "keep_checkpoints", "sync_path", "hang_timeout", "logger",
    "logger_options", "length_multiple", "recomputed_share", "fixed_length", "lane_length", "lanes_per_row",
]  # fmt: skip


def fixed_settings(cfg: Config) -> dict[str, Any]:
    """Less those that are off or empty, so that a script with more settings can still go on."""
    settings = {name: value for name, value in (JOB | asdict(cfg)).items() if name not in MAY_CHANGE}
    return {name: value for name, value in settings.items() if value or type(value) in (int, float)}


def require_same_settings(cfg: Config, state: State) -> None:
    then, now = state["settings"], fixed_settings(cfg)
    if changed := [name for name in then | now if name not in MAY_CHANGE and then.get(name) != now.get(name)]:
        told = "; ".join(f"{name} was {then.get(name)!r} and is now {now.get(name)!r}" for name in changed)
        raise SystemExit(f"Cannot resume with other settings: {told}. Change that back, or start a new run.")


def fingerprint(*splits: Dataset | None) -> str:
    """Of each split's length and a thousand or so of its rows, evenly spaced."""
    samples = [(len(rows), rows[:: len(rows) // 1000 + 1]) for rows in splits if rows]
    return hashlib.sha256(json.dumps(samples, sort_keys=True).encode()).hexdigest()
