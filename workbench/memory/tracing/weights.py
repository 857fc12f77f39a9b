"""A model's weights, counted by where they lie and whether they train."""

from collections.abc import Iterable
from typing import Any

from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from ...recipe.runtime.host_table import separate_embedding
from ..profile import Part, Weights


def count_weights(model: Any, blocks: dict[str, nn.Module]) -> Weights:
    linear = [
        module.weight
        for block in blocks.values()
        for name, module in block.named_modules()
        if isinstance(module, nn.Linear | Conv1D) and "lora_" not in name
    ]
    quantizable = {id(weight) for weight in linear if not weight.requires_grad}

    def part(weights: Iterable[Tensor]) -> Part:
        counts = [(w.numel(), w.numel() * w.requires_grad, w.numel() * (id(w) in quantizable)) for w in weights]
        return Part(*(sum(count[column] for count in counts) for column in range(3)))

    inside = {id(weight): weight for block in blocks.values() for weight in block.parameters()}
    everything = list(model.parameters())
    return Weights(
        whole=part(everything),
        block=max((part(block.parameters()) for block in blocks.values()), key=lambda block: block.parameters),
        outside=part(weight for weight in everything if id(weight) not in inside),
        largest=Part(max(w.numel() for w in everything), max(w.numel() * w.requires_grad for w in everything)),
        largest_in_block=max(weight.numel() for weight in inside.values()),
        embedding=layer.weight.numel() if (layer := separate_embedding(model)) else 0,
        pinning=sum(2 ** (w.numel() - 1).bit_length() for w in everything) / sum(w.numel() for w in everything),
        adapter_width=sum(sum(weight.shape) for weight in linear),
    )
