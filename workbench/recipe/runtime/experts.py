"""The forward pass of stacked experts that may be in nf4 and have LoRA."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from peft.tuners.lora import ParamWrapper
from torch import Tensor, nn

from ..common import Model
from .grouped_products import StackedProduct
from .sizes import NF4_BLOCK
from .stacked_experts import expert_shapes


def expert_product(experts: Model, name: str, rows: Tensor, ids: Tensor, ends: Tensor) -> Tensor:
    state = getattr(experts, "quant_states", {}).get(name)
    weight, scales = getattr(experts, name), None if state is None else state.absmax
    shape = list(weight.shape if state is None else state.shape)
    assert state is None or (state.quant_type, state.blocksize, state.nested) == ("nf4", NF4_BLOCK, False)
    rows = rows.to(weight.dtype)
    result = StackedProduct.apply(rows, weight, scales, ends, shape, [0, 1, 2] if experts.is_transposed else [0, 2, 1])
    if experts.has_bias:
        result = result + getattr(experts, f"{name}_bias")[ids]
    if name in experts.adapters:
        # A and B are called as layers, since that is when ZeRO-3 gathers their weights.
        lora = experts.adapters[name]
        a, b, count, rank = lora.lora_A["default"], lora.lora_B["default"], shape[0], lora.r["default"]
        narrow = a(lora.lora_dropout["default"](rows), ends, [count, rank, rows.size(1)], [0, 2, 1])
        result = result + b(narrow * lora.scaling["default"], ends, [result.size(1), rank, count], [2, 1, 0])
    return result


def moved_to(places: Tensor, rows: Tensor) -> Tensor:
    """The gradient of `rows[indices]` would be summed with atomic additions in 16 bits. This one is only gathered."""
    return torch.empty_like(rows).index_put_((places,), rows)


def run_experts(experts: Model, hidden: Tensor, choices: Tensor, weights: Tensor) -> Tensor:
    """Each token has a row for each expert that it chose, and the rows are sorted by expert."""
    ids, places = choices.flatten().long().sort(stable=True)
    counts = ids.new_zeros(experts.num_experts).scatter_add(0, ids, torch.ones_like(ids))
    ends, sorted_places = counts.cumsum(0).int(), moved_to(places, torch.arange(places.size(0), device=places.device))
    rows = moved_to(sorted_places, hidden[:, None].expand(-1, choices.size(-1), -1).flatten(0, 1))
    rows = expert_product(experts, "gate_up_proj" if experts.has_gate else "up_proj", rows, ids, ends)
    rows = experts._apply_gate(rows) if experts.has_gate else experts.act_fn(rows)
    rows = expert_product(experts, "down_proj", rows, ids, ends)
    if getattr(experts, "has_post_expert_norm", False):
        rows = experts._apply_post_expert_norm(rows, ids)
    return (moved_to(places, rows).unflatten(0, choices.shape) * weights[..., None]).sum(1).to(hidden.dtype)


def run_lora_matrix(layer: Model, rows: Tensor, ends: Tensor, shape: list[int], order: list[int]) -> Tensor:
    return StackedProduct.apply(rows, layer.weight, None, ends, shape, order)


def run_base_layer(wrapper: Model, *inputs: Tensor) -> Tensor:
    return wrapper.base_layer(*inputs)


def use_grouped_experts(model: Model) -> None:
    """peft would add B @ A to every expert's weights in each pass. Here only the rows go through A and B."""
    forwards: dict[Any, Any] = {layer: run_experts for layer in model.modules() if expert_shapes(layer)}
    for experts in forwards:
        experts.adapters = {}
    for lora in model.modules():
        if isinstance(lora, ParamWrapper):
            vars(lora.get_base_layer())["adapters"][lora.parameter_name] = lora
            forwards[lora] = run_base_layer
            forwards[lora.lora_A["default"]] = forwards[lora.lora_B["default"]] = run_lora_matrix
    # If each layer had a `forward` of its own, every block would be compiled separately.
    by_class = {type(layer): forward for layer, forward in forwards.items()}
    classes = {kind: type(kind.__name__, (kind,), {"forward": forward}) for kind, forward in by_class.items()}
    for layer in forwards:
        layer.__class__ = classes[type(layer)]


@contextmanager
def unpacked_shapes(model: Model) -> Iterator[None]:
    """peft sizes an adapter by its weight, so meanwhile an empty tensor of the true shape replaces a packed one."""
    packed = {(layer, n): getattr(layer, n) for layer in model.modules() for n in getattr(layer, "quant_states", ())}
    for (layer, name), weight in packed.items():
        setattr(layer, name, nn.Parameter(weight.data.new_empty(()).expand(layer.quant_states[name].shape), False))
    yield
    for (layer, name), weight in packed.items():
        setattr(layer, name, weight)
