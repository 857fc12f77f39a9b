"""A model's head: the classes that it already has, and whether a language model's loss can be fused into it."""

from typing import Any

import torch
from torch import nn

from .facts import TrainedHead


def trained_head(config: Any) -> TrainedHead | None:
    classes, saved_as = [str(name) for _, name in sorted(config.id2label.items())], " ".join(config.architectures or [])
    if "TokenClassification" in saved_as:
        return TrainedHead(classes, getattr(config, "pooling", None))  # A pooled head is saved as such a class.
    has_names = classes != [f"LABEL_{row}" for row in range(len(classes))]
    return TrainedHead(classes, "auto") if "Classification" in saved_as or (has_names and not saved_as) else None


def has_plain_head(model: Any) -> bool:
    """True if the model returns its head's result untouched; Gemma caps it, and BART adds a bias.

    Found by running the model, with no blocks and with weights that take no memory. This ruins `model`.
    """
    head = model.get_output_embeddings()
    if type(head) is not nn.Linear:
        return False
    for module in list(model.modules()):
        if isinstance(module, nn.ModuleList):
            del module[:]
    model.eval().requires_grad_(False)
    for module in model.modules():
        for name, weight in list(module.named_parameters(recurse=False)):
            setattr(module, name, nn.Parameter(torch.zeros(()).expand(weight.shape), requires_grad=False))
        for name, buffer in list(module.named_buffers(recurse=False)):
            setattr(module, name, torch.zeros_like(buffer, device="cpu"))
    marker, ids = torch.full((1, 2), 3.0), torch.ones(1, 2, dtype=torch.long)
    head.forward = lambda hidden: marker  # type: ignore[method-assign, assignment]
    decoder = {"decoder_input_ids": ids} if model.config.is_encoder_decoder else {}
    try:
        return model(input_ids=ids, **decoder, use_cache=False).logits is marker and bool((marker == 3).all())
    except Exception:
        return False  # Unknown, and the model's own logits are always right.
