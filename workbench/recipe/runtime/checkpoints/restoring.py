"""Resuming from a checkpoint."""

from pathlib import Path

import torch
import torch.distributed as dist
from safetensors import safe_open
from torch import Tensor

from ...choices import chosen
from ..strategies.engine import TrainingEngine
from ..strategies.optimizers import ADAM_MOMENTS
from ..telemetry.events import EventLog
from .best import discard_best, recover_best
from .state import Progress, State, checkpoint_folder, whole_checkpoints


def all_ranks_see(engine: TrainingEngine, state: State) -> bool:
    """Whether this very checkpoint is on every rank's disk."""
    here = any(all(own[key] == state[key] for key in ("step", "seconds")) for own in whole_checkpoints(engine.cfg))
    return bool(engine.gather(torch.tensor([int(here)], device=engine.fabric.device)).all())


def restore_weight(engine: TrainingEngine, folder: Path, name: str, entry: State, shared_disk: bool) -> None:
    """Each rank maps the file, and so reads only what it keeps. With no shared disk, rank 0 sends out each tensor."""

    def fetch(key: str, shape: list[int], dtype: str = "float32") -> Tensor:
        if shared_disk:
            return safe_open(folder / entry["file"], "pt").get_tensor(f"{name}/{key}")
        value = torch.empty(shape, dtype=getattr(torch, dtype), device=engine.fabric.device)
        if engine.fabric.is_global_zero:
            value.copy_(safe_open(folder / entry["file"], "pt").get_tensor(f"{name}/{key}"))
        dist.broadcast(value, 0)
        return value

    engine.write(name, fetch("weight", entry["shape"], entry.get("dtype", "float32")))
    master, options = engine.master(name), engine.optimizer.defaults
    state = engine.optimizer.state[master]  # An optimizer makes it only at its first step, so it is made here.
    # A checkpoint that does not describe its state has AdamW's.
    described = entry.get("state", {key: {"shape": entry["shape"]} for key in ADAM_MOMENTS if entry["updates"]})
    for key, about in described.items():
        if not isinstance(about, dict):
            state[key] = about
        elif about["shape"] and about["shape"] == entry["shape"]:  # It is sharded as the weight is.
            value = fetch(key, **about)
            if key not in state:
                state[key] = torch.zeros_like(master, dtype=value.dtype)
            engine.write(name, value, key)
        else:
            if chosen.adamw_8bit:
                engine.write(name, fetch(key, **about), key)  # Its scales are sharded by the weight's rows.
            else:
                state[key] = fetch(key, **about).to(master.device, copy=True)
    if "step" not in described and (entry["updates"] or ADAM_MOMENTS[0] in described):
        on_device = options.get("fused") or options.get("capturable")
        state["step"] = torch.tensor(float(entry["updates"]), device=master.device if on_device else "cpu")


def restore_checkpoint(engine: TrainingEngine, events: EventLog, data: str) -> Progress:
    """The newest one, if there is any. `data` is the rows' fingerprint."""
    cfg, fabric = engine.cfg, engine.fabric
    if chosen.keep_best:
        discard_best(engine)
    states = fabric.broadcast(whole_checkpoints(cfg)[:1] if fabric.is_global_zero else [])
    if not states:
        return Progress(data)
    state, folder = states[0], checkpoint_folder(cfg, states[0]["step"])
    if state["data"] != data:
        raise ValueError(f"The rows are not those that {folder} was trained on. Restore the data, or start a new run.")
    if state["weights"].keys() != {name for name, weight in engine.weights.items() if weight.requires_grad}:
        raise ValueError(f"This script trains other weights than {folder} holds. Resume with the run's own script.")
    if (then := state["settings"].get("optimizer_class", "AdamW")) != (now := type(engine.optimizer).__name__):
        raise ValueError(f"{folder} holds the state of {then}, and this script uses {now}. Change that back to resume.")
    events.phase(f"Resuming from step {state['step']}")
    shared_disk = all_ranks_see(engine, state)
    for name in engine.trained():
        restore_weight(engine, folder, name, state["weights"][name], shared_disk)
    for key, value in (state.get("loss_scale") or {}).items():
        setattr(engine.loss_scale, key, value)
    if chosen.keep_best:
        recover_best(engine, folder)
    history = {int(step): metrics for step, metrics in state["history"].items()}
    return Progress(data, state["step"], state["seconds"], history, state["reason"])
