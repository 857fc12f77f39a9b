"""A model's head: the classes that it already has, and whether a language model's loss can be fused into it."""

from typing import Any

import torch
from torch import nn

from .facts import LogitTransform, TrainedHead


def trained_head(config: Any) -> TrainedHead | None:
    classes, saved_as = [str(name) for _, name in sorted(config.id2label.items())], " ".join(config.architectures or [])
    multi_label = getattr(config, "problem_type", None) == "multi_label_classification"
    if "TokenClassification" in saved_as:
        # A pooled head is saved as such a class.
        return TrainedHead(classes, getattr(config, "pooling", None), multi_label)
    has_names = classes != [f"LABEL_{row}" for row in range(len(classes))]
    is_classifier = "Classification" in saved_as or (has_names and not saved_as)
    return TrainedHead(classes, "auto", multi_label) if is_classifier else None


def find_logit_transform(model: Any) -> LogitTransform | None:
    """None if the model does anything else to its head's result, as BART does in adding a bias.

    Found by running the model, with no blocks and with weights that take no memory. This ruins `model`.
    """
    head = model.get_output_embeddings()
    if type(head) is not nn.Linear:
        return None
    for module in list(model.modules()):
        if isinstance(module, nn.ModuleList):
            del module[:]
    model.eval().requires_grad_(False)
    unknown = torch.tensor(torch.nan)  # It shows in the logits if any weight or buffer acts on them.
    for module in model.modules():
        for name, weight in list(module.named_parameters(recurse=False)):
            setattr(module, name, nn.Parameter(unknown.expand(weight.shape), requires_grad=False))
        for name, buffer in list(module.named_buffers(recurse=False)):
            setattr(
                module,
                name,
                unknown.expand(buffer.shape) if buffer.is_floating_point() else torch.zeros_like(buffer, device="cpu"),
            )
    probes = torch.tensor([2.0**-13, 2.0**40, -7.0, 3.0, 40.0])
    given, ids = probes[:, None].repeat(1, 1, head.out_features), torch.ones(1, len(probes), dtype=torch.long)
    marker = given.clone()
    head.forward = lambda hidden: marker  # type: ignore[method-assign, assignment]
    decoder = {"decoder_input_ids": ids} if model.config.is_encoder_decoder else {}
    try:
        logits = model(input_ids=ids, **decoder, use_cache=False).logits
    except Exception:
        return None  # Unknown, and the model's own logits are always right.
    if logits.shape != given.shape or not marker.equal(given):
        return None
    scale, highest = (float(f"{value:.6g}") for value in (logits[0, 0, 0] / probes[0], logits[0, 1, 0]))
    found = LogitTransform(scale, highest if highest < 1e6 else 0.0)
    expected = found.cap * torch.tanh(given * scale / found.cap) if found.cap else given * scale
    return found if scale > 0 and torch.allclose(logits, expected, rtol=1e-5) else None
