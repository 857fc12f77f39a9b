"""Writing a checkpoint."""

import json
import shutil
from collections.abc import Iterator
from dataclasses import asdict
from pathlib import Path
from typing import Any

from safetensors.torch import save as serialize_tensors
from torch import Tensor

from ...choices import chosen
from ...job.config import Config
from ..folders import discard, publish
from ..signals import heartbeat
from ..strategies.engine import TrainingEngine
from ..telemetry.events import EventLog
from .best import attach_best
from .state import LOSS_SCALE_KEYS, Progress, State, checkpoint_folder, fixed_settings, whole_checkpoints

PART_BYTES = 2**28


def weight_with_state(engine: TrainingEngine, name: str, entry: State) -> Iterator[tuple[str, Tensor]]:
    """A whole weight, and then each tensor of its optimizer state. Describes them in `entry`."""
    weight = engine.read(name)
    entry |= {"shape": list(weight.shape), "updates": 0, "state": {}}
    yield "weight", weight
    del weight
    state: dict[str, Any] = engine.optimizer.state[engine.master(name)]
    for key, value in sorted(state.items()):
        if not isinstance(value, Tensor):
            entry["state"][key] = value
        elif key == "step":
            entry["updates"] = int(value)
        else:
            value = engine.read(name, key) if value.ndim else value
            entry["state"][key] = {"shape": list(value.shape), "dtype": str(value.dtype).removeprefix("torch.")}
            yield key, value


def checkpoint_parts(engine: TrainingEngine, index: State) -> Iterator[tuple[str, dict[str, Tensor]]]:
    """The trained weights and their state, gathered one at a time into files' worths on rank 0. Fills `index`."""
    number, size, part = 0, 0, dict[str, Tensor]()
    for name in engine.trained():
        if size >= PART_BYTES:
            yield f"part-{number}.safetensors", part
            number, size, part = number + 1, 0, {}
        index[name] = {"file": f"part-{number}.safetensors"}
        for key, value in weight_with_state(engine, name, index[name]):
            if engine.fabric.is_global_zero:
                part[f"{name}/{key}"] = value.to("cpu", copy=True).contiguous()
            size += value.nbytes
            heartbeat.set()
    yield f"part-{number}.safetensors", part


def save_checkpoint(engine: TrainingEngine, events: EventLog, progress: Progress) -> None:
    """It holds whole tensors, so any strategy on any devices can resume from it, and only rank 0 needs the disk."""
    events.phase("Saving a checkpoint")
    cfg, scale = engine.cfg, engine.loss_scale if engine.cfg.precision == "fp16" else None
    state: State = {"format": 1, **asdict(progress), "settings": fixed_settings(cfg), "weights": {}}
    if (kind := type(engine.optimizer).__name__) != "AdamW":
        state["settings"]["optimizer_class"] = kind  # As a setting, it makes a script that knows only AdamW refuse.
    state["loss_scale"] = {key: getattr(scale, key) for key in LOSS_SCALE_KEYS if hasattr(scale, key)}
    parts = checkpoint_parts(engine, state["weights"])
    if engine.fabric.is_global_zero:
        draft = checkpoint_folder(cfg, progress.step).with_suffix(".partial")
        try:
            prune_checkpoints(cfg)
            draft.mkdir(parents=True)
            for name, part in parts:
                (draft / name).write_bytes(serialize_tensors(part))
                part.clear()
            if chosen.keep_best:
                attach_best(cfg, draft)
            files = filter(Path.is_file, draft.rglob("*"))
            state["files"] = {path.relative_to(draft).as_posix(): path.stat().st_size for path in files}
            (draft / "state.json").write_text(json.dumps(state, indent=1))
            publish(draft)
            prune_checkpoints(cfg)
            events.emit("checkpoint", step=progress.step)
        except OSError as error:
            shutil.rmtree(draft, ignore_errors=True)
            events.note(f"No checkpoint at step {progress.step}: {error}. Any earlier ones are kept.")
    for _ in parts:  # The other ranks only serve their shards, and rank 0 must see that through even if it failed.
        pass


def prune_checkpoints(cfg: Config) -> None:
    """All but the newest whole ones go, and with them whatever a killed save has left."""
    kept = [checkpoint_folder(cfg, state["step"]) for state in whole_checkpoints(cfg)[: cfg.keep_checkpoints]]
    for folder in set(checkpoint_folder(cfg, 0).parent.glob("step-*")) - set(kept):
        discard(folder)
