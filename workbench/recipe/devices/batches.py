"""Which rows each rank takes in each pass, and how they become tensors."""

import itertools
import math
from collections.abc import Iterator

import numpy as np
import torch
from datasets import Dataset
from torch import Tensor
from torch.nn.functional import pad
from torch.nn.utils.rnn import pad_sequence

from ..config import Config
from ..kinds import IGNORE, Batch, Work
from .engine import Engine
from .heartbeat import heartbeat


def shuffled_steps(cfg: Config, count: int, done: int) -> Iterator[list[int]]:
    """The rows of each step after `done`, settled by seed and batch size alone. An epoch's last takes what is left."""
    first_epoch, skipped = divmod(done, math.ceil(count / cfg.batch_size))
    for epoch in itertools.count(first_epoch):
        order = np.random.default_rng([cfg.seed, epoch]).permutation(count)
        for start in range(0, count, cfg.batch_size)[skipped if epoch == first_epoch else 0 :]:
            yield order[start : start + cfg.batch_size].tolist()


def longest_first(examples: Dataset, indices: list[int]) -> tuple[list[int], int]:
    """A step's rows in an order in which each pass holds like lengths, and so little padding; and its targets."""
    rows = examples.with_format("arrow")[indices]
    lengths = rows["input_ids"].combine_chunks().value_lengths().to_numpy()
    return [indices[place] for place in np.argsort(-lengths, kind="stable")], int(rows["targets"].to_numpy().sum())


def seed_dropout(cfg: Config, step: int, rank: int) -> None:
    """Each step and rank draws its own, so a checkpoint needs no generator's state."""
    seed = int(np.random.SeedSequence([cfg.seed, step, rank]).generate_state(1)[0])
    torch.default_generator.manual_seed(seed)  # torch.manual_seed would record a traceback for each absent backend.
    if torch.cuda.is_initialized():
        torch.cuda.manual_seed(seed)


def take_pass(cfg: Config, engine: Engine, examples: Dataset, indices: list[int], number: int) -> Batch:
    """This rank's rows in one pass over `indices`. Every rank must run every pass, so copies fill up a short one."""
    heartbeat.set()
    start = (number * engine.fabric.world_size + engine.fabric.global_rank) * engine.rows
    mine = indices[start : start + engine.rows]
    columns = examples[mine + indices[-1:] * (engine.rows - len(mine))]
    columns["attention_mask"] = [[1] * len(ids) for ids in columns["input_ids"]]
    batch = {"real": torch.arange(engine.rows) < len(mine)}
    for name, values in columns.items():
        if not isinstance(values[0], list):
            batch[name] = torch.tensor(values)
            continue
        filler = {"input_ids": engine.model.config.pad_token_id or 0, "labels": IGNORE}.get(name, 0)
        batch[name] = pad_sequence([torch.LongTensor(row) for row in values], batch_first=True, padding_value=filler)
        longest = batch[name].size(1)
        room = max(cfg.max_length - longest, 0) if engine.module.training else 0
        extra = room if cfg.fixed_length else min(-longest % cfg.length_multiple, room)
        batch[name] = pad(batch[name], (0, extra), value=filler)
    return {name: tensor.to(engine.fabric.device, non_blocking=True) for name, tensor in batch.items()}


@torch.no_grad()
@torch.compiler.set_stance("force_eager")
def each_row(cfg: Config, engine: Engine, examples: Dataset, work: Work) -> Tensor:
    """`work`'s result for every example, exactly once and in order, on every rank."""
    engine.module.eval()
    indices, results = list(range(len(examples))), []
    for number in range(math.ceil(len(indices) / (engine.rows * engine.fabric.world_size))):
        result = engine.module(work, take_pass(cfg, engine, examples, indices, number))
        results.append(engine.gather(result).flatten(0, 1).cpu())
    engine.module.train()
    return torch.cat(results)[: len(indices)]
