"""Optional: the model made from the best validations, in place of the last step."""

from pathlib import Path

import torch
import torch.distributed as dist
from datasets import Dataset
from safetensors import safe_open
from safetensors.torch import save_file

from ..config import Config
from ..devices.heartbeat import heartbeat
from ..devices.strategy import Trainer, write_weight
from ..kinds import Tokenizer
from ..output.folders import discard, link_tree
from ..output.log import Log
from ..output.saving.collect import collect_weights
from .ranking import History, best_first, merit
from .scoring import assess


def keep_if_best(cfg: Config, trainer: Trainer, history: History) -> None:
    folder, best, step = Path(cfg.out, "best"), best_first(cfg, history)[: cfg.keep_best], max(history)
    if step in best and (weights := collect_weights(trainer, trained_only=True)):
        folder.mkdir(exist_ok=True)
        save_file(weights, folder / f"{step}.safetensors")
        for dropped in history.keys() - best:
            (folder / f"{dropped}.safetensors").unlink(missing_ok=True)


def load_mean(cfg: Config, trainer: Trainer, steps: list[int]) -> None:
    """Rank 0 alone has the files, and averages one weight at a time."""
    files = [Path(cfg.out, "best", f"{step}.safetensors") for step in steps]
    for name in trainer.trained():
        value = trainer.read(name).to(trainer.fabric.device, copy=True)
        if trainer.fabric.is_global_zero:
            value.copy_(torch.stack([safe_open(file, "pt").get_tensor(name) for file in files]).mean(0))
        dist.broadcast(value, 0)
        write_weight(trainer, name, value)
        heartbeat.set()


def restore_best(
    cfg: Config, trainer: Trainer, tokenizer: Tokenizer, log: Log, rows: Dataset, history: History
) -> None:
    if not history:
        return
    log("phase", message="Making the model from the best validations")
    best = best_first(cfg, history)[: cfg.keep_best]
    chosen, metrics = best[:1], history[best[0]]
    trials = {"best": [], "uniform_soup": [best[1:]], "greedy_soup": [[step] for step in best[1:]]}[cfg.average]
    for added in trials:
        load_mean(cfg, trainer, chosen + added)
        tried = assess(cfg, trainer, tokenizer, rows)[0]
        if cfg.average == "uniform_soup" or merit(cfg, tried) >= merit(cfg, metrics):
            chosen, metrics = chosen + added, tried
    load_mean(cfg, trainer, chosen)
    log("kept", steps=chosen, **metrics)


def discard_kept(cfg: Config, trainer: Trainer) -> None:
    if trainer.fabric.is_global_zero:
        discard(Path(cfg.out, "best"))


def attach_kept(cfg: Config, checkpoint: Path) -> None:
    """A checkpoint has links of its own, since later validations may drop these weights."""
    if Path(cfg.out, "best").exists():
        link_tree(Path(cfg.out, "best"), checkpoint / "best")


def recover_kept(cfg: Config, trainer: Trainer, checkpoint: Path) -> None:
    if trainer.fabric.is_global_zero and (checkpoint / "best").exists():
        link_tree(checkpoint / "best", Path(cfg.out, "best"))
