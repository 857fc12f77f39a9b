from torch import Tensor
from torch.nn.functional import cross_entropy

from ...kinds import Batch, Model
from ..head import AutoModel, row_logits

__all__ = ["AutoModel", "row_losses"]


def row_losses(model: Model, batch: Batch) -> Tensor:
    return cross_entropy(row_logits(model, batch), batch["labels"], reduction="none")
