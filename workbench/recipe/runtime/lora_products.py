"""A frozen layer and its LoRA adapter as one product, for compiled blocks."""

from typing import Any

import torch
from bitsandbytes.nn import Linear4bit
from peft.tuners.lora import LoraLayer
from torch import Tensor, nn

from ..choices import chosen
from ..common import Model


@torch.library.custom_op("training_workbench::adapted_product", mutates_args=())
def adapted_product(
    x: Tensor, weight: Tensor, scales: Tensor | None, thin: Tensor, wide: Tensor, backward: bool
) -> Tensor:
    """`x @ weight.T + thin @ wide`, or with `weight` itself in the backward pass.

    The large product adds to the small one's result as it writes its own, which spares a pass over it. The compiler
    does not look inside, so it can neither undo that nor keep a dequantized weight for the backward pass.
    """
    if chosen.quantized and scales is not None:
        shape = (x.size(1), wide.size(1)) if backward else (wide.size(1), x.size(1))
        weight = torch.ops.bitsandbytes.dequantize_4bit.default(weight, scales, 64, "nf4", shape, x.dtype)
    return (thin @ wide).addmm_(x, weight if backward else weight.T)


class AdaptedLinear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, scales: Any, a: Tensor, b: Tensor, scaling: float) -> Tensor:
        thin = x @ a.T * scaling
        ctx.scaling = scaling
        ctx.save_for_backward(x, weight, scales, a, b, thin)
        return adapted_product(x, weight, scales, thin, b.T, False)

    @staticmethod
    def backward(ctx: Any, of_result: Tensor) -> tuple[Tensor | None, ...]:
        x, weight, scales, a, b, thin = ctx.saved_tensors
        of_thin = of_result @ b * ctx.scaling
        of_x = adapted_product(of_result, weight, scales, of_thin, a, True)
        return of_x, None, None, of_thin.T @ x, of_result.T @ thin, None


def with_fused_product(kind: Any) -> type:
    """It makes a class. If each layer had a `forward` of its own, every block would be compiled separately."""

    def forward(layer: Model, hidden: Tensor) -> Tensor:
        if not layer.training or layer.disable_adapters:
            return kind.forward(layer, hidden)
        base, a, b = layer.base_layer, layer.lora_A["default"].weight, layer.lora_B["default"].weight
        scales = base.quant_state.absmax if hasattr(base, "quant_state") else None
        result = AdaptedLinear.apply(hidden.flatten(0, -2), base.weight, scales, a, b, layer.scaling["default"])
        return (result if base.bias is None else result + base.bias).unflatten(0, hidden.shape[:-1])

    return type(kind.__name__, (kind,), {"forward": forward})


def is_plain_lora(layer: Model) -> bool:
    """An edited script may give a layer what the fused product would leave out."""
    bases = (nn.Linear, Linear4bit) if chosen.quantized else (nn.Linear,)
    if not isinstance(layer, LoraLayer) or type(layer.base_layer) not in bases:
        return False
    extras = layer.lora_variant or layer.lora_bias["default"] or layer.base_layer.weight.requires_grad
    return not extras and isinstance(layer.lora_dropout["default"], nn.Identity)


def fuse_lora_products(model: Model) -> None:
    adapted_product.register_fake(lambda x, weight, scales, thin, wide, backward: x.new_empty(x.size(0), wide.size(1)))
    layers = list(filter(is_plain_lora, model.modules()))
    kinds = {kind: with_fused_product(kind) for kind in set(map(type, layers))}
    for layer in layers:
        layer.__class__ = kinds[type(layer)]
