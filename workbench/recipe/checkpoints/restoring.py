"""Going on from a checkpoint."""

import torch
import torch.distributed as dist
from safetensors import safe_open

from ..config import Config
from ..devices.optimizer import MOMENTS, set_updates
from ..devices.strategy import Trainer, write_weight
from ..devices.strategy.loss_scale import write_scale
from ..evaluation.keeping import discard_kept, recover_kept
from ..output.log import Log
from .listing import checkpoint_folder, whole_checkpoints
from .progress import Progress


def restore_checkpoint(cfg: Config, trainer: Trainer, log: Log, data: str) -> Progress:
    """The newest one, if there is any. Rank 0 reads it and sends it out, a tensor at a time."""
    fabric = trainer.fabric
    discard_kept(cfg, trainer)
    states = fabric.broadcast(whole_checkpoints(cfg)[:1] if fabric.is_global_zero else [])
    if not states:
        return Progress(data)
    state, folder = states[0], checkpoint_folder(cfg, states[0]["step"])
    if state["data"] != data:
        raise ValueError(f"The rows are not those that {folder} was trained on. Restore the data, or start a new run.")
    if state["weights"].keys() != {name for name, weight in trainer.weights.items() if weight.requires_grad}:
        raise ValueError(f"This script trains other weights than {folder} holds. Resume with the run's own script.")
    log("phase", message=f"Resuming from step {state['step']}")
    for name in trainer.trained():
        entry = state["weights"][name]
        set_updates(trainer.optimizer, trainer.master(name), entry["updates"])
        for moment in [None, *MOMENTS] if entry["updates"] else [None]:
            value = torch.empty(entry["shape"], device=fabric.device)
            if fabric.is_global_zero:
                value.copy_(safe_open(folder / entry["file"], "pt").get_tensor(f"{name}/{moment or 'weight'}"))
            dist.broadcast(value, 0)
            write_weight(trainer, name, value, moment)
    write_scale(trainer, state.get("loss_scale"))
    recover_kept(cfg, trainer, folder)
    history = {int(step): metrics for step, metrics in state["history"].items()}
    return Progress(data, state["step"], state["seconds"], history, state["reason"])
