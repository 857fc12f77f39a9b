"""Whether a decoder gives the same logits for rows laid end to end as for padded ones.

Found by running the script's own packing on the model at its real widths. Its weights are views of a little noise, and
its linear layers and experts, which act on each token alone, have cheap stand-ins.
"""

from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode

LENGTHS = (7, 13, 2, 10)
WINDOW = 4  # Windows, chunks and the like are narrowed to this, so that those rows exceed them.
REACHES = ("sliding_window", "attention_chunk_size", "window_size", "index_topk", "floor_scale")


class CheapProducts(TorchFunctionMode):
    def __torch_function__(self, function: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function is functional.embedding:
            return args[1][args[0]]
        if function is functional.linear or function is torch.addmm:
            given, weight = args[:2] if function is functional.linear else (args[1], args[2].T)
            return given[..., (torch.arange(len(weight)) * 7 + 1) % given.size(-1)] * weight[:, 0]
        return function(*args, **kwargs or {})


def packs_exactly(code: Any, model: Any, classifies: bool) -> bool:
    """`code` is the assembled script. `model` is on the meta device, and this ruins it."""
    try:
        if not (model._supports_attention_backend and code.is_like_planned(model, model.config.model_type)):
            return False
        _keep_one_block_of_each_kind(model, code.find_blocks(model))
        _fill_with_noise(model.eval())
        _narrow_windows(model.config.get_text_config())
        mask = (torch.arange(max(LENGTHS)) < torch.tensor(LENGTHS)[:, None]).long()
        ids = torch.randint(3, 100, mask.shape, generator=torch.Generator().manual_seed(0))
        ids.masked_fill_(mask == 0, max(getattr(model.config.get_text_config(), "pad_token_id", None) or 0, 0))
        with torch.no_grad(), CheapProducts():
            tried = (_of_classifier if classifies else _of_language_model)(code, model, ids, mask)
            expected, *others = (logits[mask.bool()] if logits.ndim == 3 else logits for logits in tried)
        return all((logits - expected).norm() < 1e-4 * expected.norm() for logits in others)
    except Exception:
        return False  # Unknown, and padded rows are always right.


def _of_language_model(code: Any, model: Any, ids: Tensor, mask: Tensor) -> Iterator[Tensor]:
    """Its own logits, those of packed rows, and those of padded rows as it would then generate from them."""
    yield model(input_ids=ids, use_cache=False).logits
    code.use_packed_attention(model)
    yield code.call_packed(lambda _, **inputs: model(**inputs, use_cache=False).logits, ids, mask, ids)
    yield model(input_ids=ids, attention_mask=mask, use_cache=False).logits


def _of_classifier(code: Any, model: Any, ids: Tensor, mask: Tensor) -> Iterator[Tensor]:
    yield model(input_ids=ids, attention_mask=mask).logits
    code.use_packed_attention(model)
    code.pack_below_head(model)
    yield model(input_ids=ids, attention_mask=mask).logits


def _keep_one_block_of_each_kind(model: Any, blocks: dict[str, nn.Module]) -> None:
    listed = getattr(model.config.get_text_config(), "layer_types", None) or [""]
    kinds = [
        (listed[place % len(listed)], [type(module) for module in block.modules()])
        for place, block in enumerate(blocks.values())
    ]
    if len(stacks := {name.rpartition(".")[0] for name in blocks}) == 1:
        del model.get_submodule(stacks.pop())[max(map(kinds.index, kinds)) + 2 :]


def _fill_with_noise(model: Any) -> None:
    tensors = [*model.parameters(), *model.buffers()]
    noise = torch.randn(max(sum(tensor.shape) for tensor in tensors) + 4096, generator=torch.Generator().manual_seed(0))
    for place, (name, module) in enumerate(model.named_modules()):
        for key, weight in list(module.named_parameters(recurse=False)):
            view = noise.as_strided(weight.shape, [1] * weight.ndim, place % 4096)
            setattr(module, key, nn.Parameter(view, requires_grad=False))
        for key, buffer in list(module.named_buffers(recurse=False)):
            view = noise.abs().as_strided(buffer.shape, [1] * buffer.ndim)
            setattr(module, key, view if buffer.is_floating_point() else torch.zeros_like(buffer, device="cpu"))
        if name.endswith(".experts") and any(weight.ndim == 3 for weight in module.parameters()):
            module.forward = _unchanged


def _unchanged(hidden_states: Tensor, *_: Any, **__: Any) -> Tensor:
    return hidden_states


def _narrow_windows(config: Any) -> None:
    for key in REACHES:
        if getattr(config, key, None):
            setattr(config, key, WINDOW)
    if "llama_4_scaling_beta" in (rope := getattr(config, "rope_parameters", None) or {}):
        rope["original_max_position_embeddings"] = WINDOW
