"""Optional: the blocks' matrix products in fp8."""

from functools import partial

from torch import Tensor, nn
from torch.func import functional_call
from torchao.float8 import Float8LinearConfig, convert_to_float8_training
from transformers.pytorch_utils import Conv1D

from ..kinds import Model
from .blocks import find_blocks


def float8_layers(model: Model) -> list[nn.Module]:
    """The kernels take only widths that are multiples of 16. An adapter is too thin to gain."""
    return [
        layer
        for block in find_blocks(model).values()
        for name, layer in block.named_modules()
        if type(layer) in (nn.Linear, Conv1D) and "lora_" not in name and not any(n % 16 for n in layer.weight.shape)
    ]


def float8_forward(linear: nn.Module, layer: Model, hidden: Tensor) -> Tensor:
    if not layer.training:  # The model is scored as it will be used, in bf16.
        return type(layer).forward(layer, hidden)
    weight = layer.weight.T if isinstance(layer, Conv1D) else layer.weight
    product = functional_call(linear, {"weight": weight}, hidden)
    return product if layer.bias is None else product + layer.bias


def use_float8(model: Model) -> None:
    """Each layer lends its weight to one of torchao's, which could not take the place of GPT-2's Conv1D."""
    config = Float8LinearConfig(pad_inner_dim=True)  # A pass's tokens need not be a multiple of 16.
    linear = convert_to_float8_training(nn.Linear(16, 16, bias=False, device="meta"), config=config)
    for layer in float8_layers(model):
        layer.forward = partial(float8_forward, linear, layer)
