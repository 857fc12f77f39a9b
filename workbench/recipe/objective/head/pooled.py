from torch import Tensor
from transformers import AutoModelForTokenClassification

from ...kinds import Batch, Model
from .inputs import model_inputs
from .unpacking import keep_rows_apart, unpack_rows

# A linear head commutes with pooling, so the token classifier serves, and plain transformers can load the result.
# For T5 it holds the encoder alone.
AutoModel = AutoModelForTokenClassification


def row_logits(model: Model, batch: Batch) -> Tensor:
    inputs, mask = model_inputs(batch), batch["attention_mask"]
    inputs = keep_rows_apart(inputs, batch)
    logits = model(**inputs).logits.float()
    logits = unpack_rows(logits, batch)
    if model.config.pooling == "cls":
        mask = mask * (mask.cumsum(1) == 1)
    elif model.config.pooling == "last":
        mask = mask * (mask.cumsum(1) == mask.sum(1, keepdim=True))
    return (logits * mask[..., None]).sum(1) / mask.sum(1, keepdim=True)
