from torch import Tensor

from ...kinds import Batch, Model
from ..head import AutoModel, row_logits

__all__ = ["AutoModel", "row_losses"]


def row_losses(model: Model, batch: Batch) -> Tensor:
    return (row_logits(model, batch)[:, 0] - batch["labels"]) ** 2
