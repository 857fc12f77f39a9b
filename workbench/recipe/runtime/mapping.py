"""Building a model whose weights are views of its checkpoint's mapped files, and so take no memory of their own."""

from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from types import SimpleNamespace
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor, nn
from transformers import core_model_loading

from ..choices import chosen
from ..common import Model


def view_as_stored(sources: set[type], stored: Any, device: Any = None, dtype: Any = None) -> Tensor:
    """A matrix that is stored in 16 bits stays so. To cast it would be to copy it."""
    sources.add(type(stored))
    tensor = stored[...]
    stays = dtype == torch.float32 and tensor.dtype in (torch.bfloat16, torch.float16) and tensor.ndim > 1
    return tensor.to(device=device, dtype=None if stays else dtype)


def stack_later(
    converter: Any, name: str, convert: Any = core_model_loading.WeightConverter.convert, **options: Any
) -> Any:
    """Checkpoints hold each expert apart, and to stack them is to copy them.

    So until it is placed, a stacked weight is a single NaN with the right shape, whose `stack` gives the real values.
    """
    if "experts" not in name:
        return convert(converter, name, **options)
    sources = converter.materialize_tensors()

    def converted(move: Callable[[Tensor], Tensor]) -> dict[str, Any]:
        converter.collected_tensors = {key: [move(tensor) for tensor in tensors] for key, tensors in sources.items()}
        return convert(converter, name, **options)

    shapes = converted(lambda tensor: tensor.to("meta"))
    if not all(isinstance(weight, Tensor) and weight.ndim == 3 for weight in shapes.values()):
        return converted(lambda tensor: tensor)
    # By then an adapter may have renamed the weights, and errors must be raised rather than noted for the report.
    options |= {"model": SimpleNamespace(get_parameter=shapes.get), "loading_info": None}
    weights = {key: nn.Parameter(torch.tensor(torch.nan).expand(weight.shape)) for key, weight in shapes.items()}
    for key, weight in weights.items():
        vars(weight)["stack"] = lambda move, key=key: converted(move)[key]
    return weights


def build_mapped(build: Callable[[], Model]) -> tuple[Model, bool]:
    """The model, and whether it came from safetensors files. The oldest .bin files cannot be mapped.

    The model is still asked for in fp32, so its buffers and new weights are those of a plain load. transformers' own
    loaders for shards would tie Flan-T5's separate head to the embedding, and leave rotary buffers unset.
    """
    sources: set[type] = set()
    with ExitStack() as patches:
        view = partial(view_as_stored, sources)  # If the private name goes, only memory is lost.
        patches.enter_context(patch.object(core_model_loading, "_materialize_copy", view, create=True))
        patches.enter_context(patch.object(core_model_loading.WeightConverter, "convert", stack_later))
        if chosen.adapter:  # peft would round a new adapter to the dtype in which its base is stored.
            for kind in ("tuners_utils.BaseTunerLayer", "lora.ParamWrapper"):
                patches.enter_context(patch(f"peft.tuners.{kind}._move_adapter_to_device_of_base_layer"))
        model = build()
    for buffer in model.buffers():
        if buffer.dtype in (torch.bfloat16, torch.float16):
            buffer.data = buffer.data.float()
    return model, Tensor not in sources
