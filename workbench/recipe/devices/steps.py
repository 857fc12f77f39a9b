"""The rows of each step."""

import itertools
import math
from collections.abc import Iterator

import numpy as np
import torch
from datasets import Dataset

from ..config import Config
from .engine import Engine
from .passes import cut_passes


def shuffled_steps(cfg: Config, count: int, done: int) -> Iterator[list[int]]:
    """The rows of each step after `done`, settled by seed and batch size alone. An epoch's last takes what is left."""
    first_epoch, skipped = divmod(done, math.ceil(count / cfg.batch_size))
    for epoch in itertools.count(first_epoch):
        order = np.random.default_rng([cfg.seed, epoch]).permutation(count)
        for start in range(0, count, cfg.batch_size)[skipped if epoch == first_epoch else 0 :]:
            yield order[start : start + cfg.batch_size].tolist()


class Steps:
    """Holds this rank's passes of the next step, which are read while the GPU still works on the one before."""

    def __init__(self, engine: Engine, examples: Dataset, done: int) -> None:
        self.engine, self.examples = engine, examples.with_format("arrow")
        self.order = shuffled_steps(engine.cfg, len(examples), done)
        self.read_ahead()

    def read_ahead(self) -> None:
        indices = next(self.order)
        table = self.examples[indices]
        self.upcoming = cut_passes(self.engine, self.examples, indices, table)
        # Every target of the step weighs the same, whichever pass and rank it falls in. The ranks are then averaged.
        weight = self.engine.fabric.world_size / max(int(table["targets"].to_numpy().sum()), 1)
        for batch in self.upcoming:
            batch["weight"] = batch["real"] * weight


def seed_dropout(cfg: Config, step: int, rank: int) -> None:
    """Each step and rank draws its own, so a checkpoint needs no generator's state."""
    seed = int(np.random.SeedSequence([cfg.seed, step, rank]).generate_state(1)[0])
    torch.default_generator.manual_seed(seed)  # torch.manual_seed would record a traceback for each absent backend.
    if torch.cuda.is_initialized():
        torch.cuda.manual_seed(seed)
