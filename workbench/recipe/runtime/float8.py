"""The blocks' matrix products in fp8."""

from typing import Any

from torch import Tensor, nn
from torch.func import functional_call
from torchao.float8 import Float8LinearConfig, convert_to_float8_training
from transformers.pytorch_utils import Conv1D

from ..common import Model
from .layers import find_blocks


def float8_layers(model: Model) -> list[nn.Module]:
    """The kernels take only widths that are multiples of 16. An adapter is too thin to gain."""
    return [
        layer
        for block in find_blocks(model).values()
        for name, layer in block.named_modules()
        if type(layer) in (nn.Linear, Conv1D) and "lora_" not in name and not any(n % 16 for n in layer.weight.shape)
    ]


def in_float8(kind: Any, linear: nn.Module) -> type:
    """It makes a class. If each layer had a `forward` of its own, every block would be compiled separately."""

    def forward(layer: Model, hidden: Tensor) -> Tensor:
        if not layer.training:  # The model is scored as it will be used, in bf16.
            return kind.forward(layer, hidden)
        product = functional_call(linear, {"weight": layer.weight.T if kind is Conv1D else layer.weight}, hidden)
        return product if layer.bias is None else product + layer.bias

    return type(kind.__name__, (kind,), {"forward": forward})


def use_float8(model: Model) -> None:
    """Each layer lends its weight to one of torchao's, which could not take the place of GPT-2's Conv1D."""
    config = Float8LinearConfig(pad_inner_dim=True)  # A micro-batch's tokens need not be a multiple of 16.
    linear = convert_to_float8_training(nn.Linear(16, 16, bias=False, device="meta"), config=config)
    kinds: dict[type, type] = {kind: in_float8(kind, linear) for kind in (nn.Linear, Conv1D)}
    for layer in float8_layers(model):
        layer.__class__ = kinds[type(layer)]
