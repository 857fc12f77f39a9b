"""Which rows each rank takes in each pass, and how they become tensors."""

import math

import numpy as np
import pyarrow as pa
import torch
from datasets import Dataset
from torch import Tensor

from ..config import Config
from ..kinds import IGNORE, Batch, Work
from .engine import Engine
from .heartbeat import heartbeat


def lengths_of(column: pa.ChunkedArray) -> np.ndarray:
    return np.concatenate([chunk.value_lengths().to_numpy() for chunk in column.chunks])


def take_pass(cfg: Config, engine: Engine, examples: Dataset, indices: list[int], number: int) -> Batch:
    """This rank's rows in one pass over `indices`. Every rank must run every pass, so copies fill up a short one."""
    start = (number * engine.fabric.world_size + engine.fabric.global_rank) * engine.rows
    mine = indices[start : start + engine.rows]
    table = examples[mine + indices[-1:] * (engine.rows - len(mine))]
    batch = {"real": torch.arange(engine.rows) < len(mine)}
    for name, column in zip(table.column_names, table.columns, strict=True):
        if not pa.types.is_list(column.type):
            batch[name] = torch.tensor(column.to_pylist())
            continue
        lengths = lengths_of(column)
        longest = int(lengths.max())
        room = max(cfg.max_length - longest, 0) if engine.module.training else 0
        extra = room if cfg.fixed_length else min(-longest % cfg.length_multiple, room)
        filled = np.arange(longest + extra) < lengths[:, None]
        filler = {"input_ids": engine.model.config.pad_token_id or 0, "labels": IGNORE}.get(name, 0)
        values = np.full(filled.shape, filler, np.int64)
        values[filled] = column.combine_chunks().flatten().to_numpy(zero_copy_only=False)
        batch[name] = torch.from_numpy(values)
        if name == "input_ids":
            batch["attention_mask"] = torch.from_numpy(filled.astype(np.int64))
    return batch


def begin_pass(batch: Batch, device: torch.device) -> Batch:
    """A copy from pinned memory joins the GPU's queue, where any other would wait for it to empty."""
    heartbeat.set()
    if device.type == "cpu":
        return batch
    return {name: tensor.pin_memory().to(device, non_blocking=True) for name, tensor in batch.items()}


@torch.no_grad()
@torch.compiler.set_stance("force_eager")
def each_row(cfg: Config, engine: Engine, examples: Dataset, work: Work) -> Tensor:
    """`work`'s result for every example, exactly once and in order, on every rank."""
    engine.module.eval()
    examples, indices, results = examples.with_format("arrow"), list(range(len(examples))), []
    for number in range(math.ceil(len(indices) / (engine.rows * engine.fabric.world_size))):
        batch = begin_pass(take_pass(cfg, engine, examples, indices, number), engine.fabric.device)
        results.append(engine.gather(engine.module(work, batch)).flatten(0, 1).cpu())
    engine.module.train()
    return torch.cat(results)[: len(indices)]
