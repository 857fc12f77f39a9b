from typing import Any

from torch import Tensor
from torch.nn.functional import pad
from transformers import AutoModelForSeq2SeqLM

from ...kinds import IGNORE, Batch, Model
from ..loss import token_losses

AutoModel: Any = AutoModelForSeq2SeqLM


def row_losses(model: Model, batch: Batch) -> Tensor:
    labels = batch["labels"]
    if hasattr(model, "prepare_decoder_input_ids_from_labels"):
        shifted = model.prepare_decoder_input_ids_from_labels(labels)
    else:
        shifted = pad(labels[:, :-1], (1, 0), value=model.config.decoder_start_token_id)
        shifted = shifted.masked_fill(shifted == IGNORE, model.config.pad_token_id)
    inputs = {"input_ids": batch["input_ids"], "attention_mask": batch["attention_mask"]}
    return token_losses(model, labels, **inputs, decoder_input_ids=shifted).sum(1)
