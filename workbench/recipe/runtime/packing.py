"""Sequence packing: short rows are laid end to end in sequences of one length."""

import math
from functools import cache

import numpy as np
import pyarrow as pa
import torch
from datasets import Dataset

from ..common import Batch
from .batching import lengths_of
from .bin_packing import best_fit
from .strategies.engine import Engine


@cache
def longest_row(examples: Dataset) -> int:
    return int(lengths_of(examples.data["input_ids"]).max())


def packed_batch(table: pa.Table, sequences: list[list[int]], shape: tuple[int, int]) -> Batch:
    """`input_ids` and `row_ids` go by packed sequence, and the rest by row. An empty one gets a filler row."""
    rows = [row for sequence in sequences for row in sequence]
    mine, ids, row_ids, starts = table.take(rows or [0]), np.zeros(shape, np.int64), np.full(shape, -1), list[int]()
    tokens = mine["input_ids"].to_numpy()
    for number, sequence in enumerate(sequences):
        start = number * shape[1]
        for row in range(len(starts), len(starts) + len(sequence)):
            starts.append(start)
            start += len(tokens[row])
            ids.flat[starts[row] : start], row_ids.flat[starts[row] : start] = tokens[row], row
    return {
        "input_ids": torch.from_numpy(ids),
        "row_ids": torch.from_numpy(row_ids),
        "starts": torch.tensor(starts or [0]),
        "attention_mask": torch.from_numpy(np.arange(shape[1]) < lengths_of(mine["input_ids"])[:, None]).long(),
        "labels": torch.tensor(mine["labels"].to_pylist()),
        "real": torch.arange(len(mine)) < len(rows),
    }


def packed_batches(engine: Engine, examples: Dataset, table: pa.Table) -> list[Batch]:
    """Every micro-batch has one shape, so a step of unusually long rows takes one micro-batch more."""
    width = max(engine.cfg.lane_length, longest_row(examples))
    count, ranks = math.ceil(engine.micro_batch_size * engine.cfg.lanes_per_row), engine.fabric.world_size
    sequences = best_fit(lengths_of(table["input_ids"]).tolist(), width)
    starts = range(engine.fabric.global_rank * count, len(sequences) + -len(sequences) % (ranks * count), ranks * count)
    return [packed_batch(table, sequences[start : start + count], (count, width)) for start in starts]
