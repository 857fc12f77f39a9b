"""What the tasks share that put a new head on a model."""

from typing import Any

import torch
from torch import Tensor, nn
from transformers import AutoModelForSequenceClassification, AutoModelForTokenClassification

from ..choices import chosen
from ..common import Batch, Model
from ..runtime.run import Runtime
from .config import Config

if not chosen.token_head:
    AutoModel: Any = AutoModelForSequenceClassification
else:
    AutoModel = AutoModelForTokenClassification


def configure_head(cfg: Config, config: Any) -> None:
    config.id2label = dict(enumerate(cfg.labels))
    config.label2id = {label: index for index, label in enumerate(cfg.labels)}
    config.get_text_config().use_cache = False  # A decoder would otherwise keep its keys and values.
    config.problem_type = chosen.problem_type
    if chosen.pooling != "auto":
        config.pooling = cfg.pooling  # In the config, it is saved with the model.
    elif chosen.token_head:
        vars(config).pop("pooling", None)  # A checkpoint's would say that the tokens' logits are to be pooled.


def change_classes(cfg: Config, model: Model) -> None:
    """The head was loaded with the checkpoint's classes. Those that stay keep their weights, and new ones are drawn."""
    *_, head = (layer for layer in model.modules() if isinstance(layer, nn.Linear))
    for name, old in list(head.named_parameters()):
        new = torch.zeros(len(cfg.labels), *old.shape[1:]).normal_(std=0.02 * (name == "weight"))
        for label, row in cfg.kept_classes.items():
            new[cfg.labels.index(label)] = old.data[row]
        setattr(head, name, nn.Parameter(new))
    model.num_labels = head.out_features = len(cfg.labels)
    configure_head(cfg, model.config)


def weights_like(cfg: Config, logits: Tensor) -> Tensor:
    """The class weights, in the order of the logits and on their device."""
    return torch.tensor([float(cfg.label_weights[label]) for label in cfg.labels]).to(logits.device, non_blocking=True)


def row_logits(run: Runtime, batch: Batch) -> Tensor:
    inputs = {name: batch[name] for name in ("input_ids", "attention_mask", "token_type_ids") if name in batch}
    if chosen.pooling == "auto":
        return run.model(**inputs).logits.float()
    else:
        # Sequence packing, in training only. T5's positions are relative, so a mask keeps the rows apart.
        if chosen.packing and "row_ids" in batch:
            inputs["attention_mask"] = batch["row_ids"][:, None, :, None] == batch["row_ids"][:, None, None, :]
        # A linear head commutes with pooling, so a token classifier serves, which plain transformers can load.
        # For T5 it holds the encoder alone.
        logits, mask = run.model(**inputs).logits.float(), batch["attention_mask"]
        if chosen.packing and "row_ids" in batch:
            places = batch["starts"][:, None] + torch.arange(logits.size(1), device=logits.device) * mask
            logits = logits.flatten(0, 1).index_select(0, places.flatten()).unflatten(0, places.shape)
        if run.model.config.pooling == "cls":
            mask = mask * (mask.cumsum(1) == 1)
        elif run.model.config.pooling == "last":
            mask = mask * (mask.cumsum(1) == mask.sum(1, keepdim=True))
        return (logits * mask[..., None]).sum(1) / mask.sum(1, keepdim=True)
