"""A model's weights, counted by where they lie and whether they train."""

import re
from collections.abc import Iterable
from typing import Any

from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from ...recipe.common import SPECIAL_LINEAR
from ...recipe.runtime.host_table import separate_embedding
from ...recipe.runtime.stacked_experts import dequantized_at_once, expert_shapes
from ..profile import Part, Weights


def count_weights(model: Any, blocks: dict[str, nn.Module]) -> Weights:
    layers = [named for prefix, block in blocks.items() for named in block.named_modules(prefix=prefix)]
    linear = [
        layer.weight
        for name, layer in layers
        if isinstance(layer, nn.Linear | Conv1D) and "lora_" not in name and not re.match(SPECIAL_LINEAR, name)
    ]
    stacks = [getattr(layer, name) for _, layer in layers for name in expert_shapes(layer)]
    experts = {id(weight) for weight in stacks if not weight.requires_grad}
    quantizable = experts | {id(weight) for weight in linear if not weight.requires_grad}

    def part(weights: Iterable[Tensor]) -> Part:
        kinds = [(w.numel(), (True, w.requires_grad, id(w) in quantizable, id(w) in experts)) for w in weights]
        return Part(*(sum(size for size, kind in kinds if kind[column]) for column in range(4)))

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
        adapter_width=sum(sum(weight.shape) for weight in linear) + sum(len(w) * sum(w.shape[1:]) for w in stacks),
        largest_linear=max((weight.numel() for weight in linear), default=0),
        largest_experts=max((dequantized_at_once(len(w), w[0].numel()) * w[0].numel() for w in stacks), default=0),
        expert_weights=sum(weight.numel() for weight in stacks),
        expert_matrices=sum(map(len, stacks)),
    )
