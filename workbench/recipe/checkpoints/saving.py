"""Writing a checkpoint."""

import json
import shutil
from collections.abc import Iterator
from dataclasses import asdict
from pathlib import Path

from safetensors.torch import save
from torch import Tensor

from ..config import Config
from ..devices.heartbeat import heartbeat
from ..devices.optimizer import MOMENTS
from ..devices.strategy import Trainer
from ..devices.strategy.loss_scale import read_scale
from ..evaluation.keeping import attach_kept
from ..output.folders import discard, publish
from ..output.log import Log
from .listing import State, checkpoint_folder, whole_checkpoints
from .progress import Progress
from .sameness import fixed_settings

PART_BYTES = 2**28


def checkpoint_parts(trainer: Trainer, index: State) -> Iterator[tuple[str, dict[str, Tensor]]]:
    """The trained weights and their moments, gathered one at a time into files' worths on rank 0. Fills `index`."""
    number, size, part = 0, 0, dict[str, Tensor]()
    for name in trainer.trained():
        if size >= PART_BYTES:
            yield f"part-{number}.safetensors", part
            number, size, part = number + 1, 0, {}
        updates = int(trainer.optimizer.state[trainer.master(name)].get("step", 0))
        for moment in [None, *MOMENTS] if updates else [None]:
            value = trainer.read(name, moment)
            if trainer.fabric.is_global_zero:
                part[f"{name}/{moment or 'weight'}"] = value.to("cpu", copy=True).contiguous()
            size += value.nbytes
            heartbeat.set()
        index[name] = {"file": f"part-{number}.safetensors", "shape": list(value.shape), "updates": updates}
    yield f"part-{number}.safetensors", part


def save_checkpoint(cfg: Config, trainer: Trainer, log: Log, progress: Progress) -> None:
    """Whole tensors, so that any strategy on any devices can go on from it, and only rank 0 needs the disk."""
    log("phase", message="Saving a checkpoint")
    state: State = {"format": 1, **asdict(progress), "settings": fixed_settings(cfg), "weights": {}}
    state["loss_scale"] = read_scale(cfg, trainer)
    parts = checkpoint_parts(trainer, state["weights"])
    if trainer.fabric.is_global_zero:
        draft = checkpoint_folder(cfg, progress.step).with_suffix(".partial")
        try:
            prune_checkpoints(cfg)
            draft.mkdir(parents=True)
            for name, part in parts:
                (draft / name).write_bytes(save(part))
                part.clear()
            attach_kept(cfg, draft)
            files = filter(Path.is_file, draft.rglob("*"))
            state["files"] = {path.relative_to(draft).as_posix(): path.stat().st_size for path in files}
            (draft / "state.json").write_text(json.dumps(state, indent=1))
            publish(draft)
            prune_checkpoints(cfg)
            log("checkpoint", step=progress.step)
        except OSError as error:
            shutil.rmtree(draft, ignore_errors=True)
            log("note", message=f"No checkpoint at step {progress.step}: {error}. Any earlier ones are kept.")
    for _ in parts:  # The other ranks only serve their shares, and rank 0 must see that through even if it failed.
        pass


def prune_checkpoints(cfg: Config) -> None:
    """All but the newest whole ones go, and with them whatever a killed save has left."""
    kept = [checkpoint_folder(cfg, state["step"]) for state in whole_checkpoints(cfg)[: cfg.keep_checkpoints]]
    for folder in set(checkpoint_folder(cfg, 0).parent.glob("step-*")) - set(kept):
        discard(folder)
