"""Which rows each rank takes in each micro-batch, and how they become tensors."""

import math

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import torch
from datasets import Dataset

from ..choices import chosen
from ..common import IGNORE, Batch, Model
from .bin_packing import deal_rows
from .signals import heartbeat
from .strategies.engine import Engine


def holds_pairs(column: pa.ChunkedArray) -> bool:
    return pa.types.is_list(column.type) and pa.types.is_list(column.type.value_type)


def lengths_of(column: pa.ChunkedArray) -> np.ndarray:
    if chosen.pairs and holds_pairs(column):
        return lengths_of(pc.list_flatten(column)).reshape(-1, 2).sum(1)
    return np.concatenate([chunk.value_lengths().to_numpy() for chunk in column.chunks])


def padding_id(model: Model) -> int:
    """A decoder's classification head finds a row's end by this id. Some configs have none, and some have -1."""
    return max(getattr(model.config.get_text_config(), "pad_token_id", None) or 0, 0)


def padded_batch(engine: Engine, examples: Dataset, indices: list[int], number: int, size: int) -> Batch:
    """This rank's rows in one micro-batch of `indices`.

    Every rank must run every micro-batch, so a short one is filled up with copies, for which `real` is false.
    """
    start = (number * engine.fabric.world_size + engine.fabric.global_rank) * size
    mine = indices[start : start + size]
    return pad_rows(engine, examples[mine + indices[-1:] * (size - len(mine))], len(mine))


def dealt_batches(engine: Engine, table: pa.Table) -> list[Batch]:
    """This rank's micro-batches of a step whose rows will be packed. Their tokens are limited, and not their rows."""
    ranks, lengths = engine.fabric.world_size, lengths_of(table["input_ids"])
    dealt = deal_rows(lengths.tolist(), engine.accumulation_steps * ranks, ranks, token_budget(engine))
    mine = dealt[engine.fabric.global_rank :: ranks]
    return [pad_rows(engine, table.take(rows or [int(lengths.argmin())]), len(rows)) for rows in mine]


def token_budget(engine: Engine) -> int:
    return math.ceil(engine.micro_batch_size * engine.cfg.tokens_per_row)


def rows_within_budget(engine: Engine, examples: Dataset) -> int:
    """The largest micro-batch size at which the examples, taken in order, never pack to more tokens than a step's."""
    lengths = lengths_of(examples.select_columns("input_ids").with_format("arrow")[:]["input_ids"])
    budget, sizes = max(token_budget(engine), lengths.max()), range(engine.micro_batch_size, 0, -1)
    return next(size for size in sizes if np.add.reduceat(lengths, range(0, len(lengths), size)).max() <= budget)


def pad_rows(engine: Engine, table: pa.Table, real: int) -> Batch:
    cfg, batch = engine.cfg, {"real": torch.arange(len(table)) < real}
    for name, column in zip(table.column_names, table.columns, strict=True):
        if not pa.types.is_list(column.type) or pa.types.is_floating(column.type.value_type):  # It holds no tokens.
            batch[name] = torch.tensor(column.to_pylist())
            continue
        if chosen.pairs and holds_pairs(column):
            column = pc.list_flatten(column)
        lengths = lengths_of(column)
        longest = int(lengths.max())
        room = max(cfg.max_length - longest, 0) if engine.module.training else 0
        extra = room if cfg.fixed_length else min(-longest % cfg.length_multiple, room)
        filled = np.arange(longest + extra) < lengths[:, None]
        filler = {"input_ids": padding_id(engine.model), "labels": IGNORE}.get(name, 0)
        values = np.full(filled.shape, filler, np.int64)
        values[filled] = column.combine_chunks().flatten().to_numpy(zero_copy_only=False)
        batch[name] = torch.from_numpy(values)
        if name == "input_ids":
            batch["attention_mask"] = torch.from_numpy(filled.astype(np.int64))
    return batch


def to_device(batch: Batch, device: torch.device) -> Batch:
    """A copy from pinned memory joins the GPU's queue, where any other would wait for that queue to empty."""
    heartbeat.set()
    if device.type == "cpu":
        return batch
    return {name: tensor.pin_memory().to(device, non_blocking=True) for name, tensor in batch.items()}
