"""Optional: a pass in which rows share lanes. T5's positions are relative, so a mask is all that it needs."""

import torch
from torch import Tensor

from ...kinds import Batch


def keep_rows_apart(inputs: Batch, batch: Batch) -> Batch:
    if (owners := batch.get("owners")) is None:  # An evaluation is not packed.
        return inputs
    return {"input_ids": batch["input_ids"], "attention_mask": owners[:, None, :, None] == owners[:, None, None, :]}


def unpack_rows(logits: Tensor, batch: Batch) -> Tensor:
    if "owners" not in batch:
        return logits
    places = batch["starts"][:, None] + torch.arange(logits.size(1), device=logits.device) * batch["attention_mask"]
    return logits.flatten(0, 1).index_select(0, places.flatten()).unflatten(0, places.shape)
