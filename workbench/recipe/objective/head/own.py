from torch import Tensor
from transformers import AutoModelForSequenceClassification

from ...kinds import Batch, Model
from .inputs import model_inputs

AutoModel = AutoModelForSequenceClassification


def row_logits(model: Model, batch: Batch) -> Tensor:
    return model(**model_inputs(batch)).logits.float()
