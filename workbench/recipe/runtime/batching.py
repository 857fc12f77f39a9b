"""Which rows each rank takes in each micro-batch, and how they become tensors."""

import numpy as np
import pyarrow as pa
import torch
from datasets import Dataset

from ..common import IGNORE, Batch, Model
from .signals import heartbeat
from .strategies.engine import Engine


def lengths_of(column: pa.ChunkedArray) -> np.ndarray:
    return np.concatenate([chunk.value_lengths().to_numpy() for chunk in column.chunks])


def padding_id(model: Model) -> int:
    """A decoder's classification head finds a row's end by this id. Some configs have none, and some have -1."""
    return max(getattr(model.config.get_text_config(), "pad_token_id", None) or 0, 0)


def padded_batch(engine: Engine, examples: Dataset, indices: list[int], number: int) -> Batch:
    """This rank's rows in one micro-batch of `indices`.

    Every rank must run every micro-batch, so a short one is filled up with copies, for which `real` is false.
    """
    cfg, size = engine.cfg, engine.micro_batch_size
    start = (number * engine.fabric.world_size + engine.fabric.global_rank) * size
    mine = indices[start : start + size]
    table = examples[mine + indices[-1:] * (size - len(mine))]
    batch = {"real": torch.arange(size) < len(mine)}
    for name, column in zip(table.column_names, table.columns, strict=True):
        if not pa.types.is_list(column.type):
            batch[name] = torch.tensor(column.to_pylist())
            continue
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
