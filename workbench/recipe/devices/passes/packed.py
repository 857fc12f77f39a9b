import math
from functools import cache

import numpy as np
import pyarrow as pa
import torch
from datasets import Dataset

from ...kinds import Batch
from ..batches import lengths_of
from ..engine import Engine
from ..lanes import fill_lanes


@cache
def longest_row(examples: Dataset) -> int:
    return int(lengths_of(examples.data["input_ids"]).max())


def pack_pass(table: pa.Table, lanes: list[list[int]], shape: tuple[int, int]) -> Batch:
    """The ids and their `owners` go by lane, and the rest by row. With no lanes, one row stands in and is not real."""
    rows = [row for lane in lanes for row in lane]
    mine, ids, owners, starts = table.take(rows or [0]), np.zeros(shape, np.int64), np.full(shape, -1), list[int]()
    tokens = mine["input_ids"].to_numpy()
    for number, lane in enumerate(lanes):
        start = number * shape[1]
        for row in range(len(starts), len(starts) + len(lane)):
            starts.append(start)
            start += len(tokens[row])
            ids.flat[starts[row] : start], owners.flat[starts[row] : start] = tokens[row], row
    return {
        "input_ids": torch.from_numpy(ids),
        "owners": torch.from_numpy(owners),
        "starts": torch.tensor(starts or [0]),
        "attention_mask": torch.from_numpy(np.arange(shape[1]) < lengths_of(mine["input_ids"])[:, None]).long(),
        "labels": torch.tensor(mine["labels"].to_pylist()),
        "real": torch.arange(len(mine)) < len(rows),
    }


def cut_passes(engine: Engine, examples: Dataset, indices: list[int], table: pa.Table) -> list[Batch]:
    """Short rows share a lane. Every pass has one shape, so a step of unusually long rows takes one pass more."""
    width = max(engine.cfg.lane_length, longest_row(examples))
    count, ranks = math.ceil(engine.rows * engine.cfg.lanes_per_row), engine.fabric.world_size
    lanes = fill_lanes(lengths_of(table["input_ids"]).tolist(), width)
    starts = range(engine.fabric.global_rank * count, len(lanes) + -len(lanes) % (ranks * count), ranks * count)
    return [pack_pass(table, lanes[start : start + count], (count, width)) for start in starts]
