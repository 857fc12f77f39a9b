"""Merging an adapter into its base, a layer at a time."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterator
from pathlib import Path

import torch
from peft import PeftModel
from peft.tuners.tuners_utils import BaseTunerLayer
from torch import Tensor, nn

from ..choices import chosen
from ..common import BLOCK, Model
from .mapping import build_mapped
from .model_shards import save_in_shards
from .placing import read_weight
from .strategies.engine import TrainingEngine
from .token_rows import ROW_CHANGES


def base_for_merging(engine: TrainingEngine, build_base: Callable[..., Model]) -> Model:
    """In the dtype of its files, in which it stays mapped from them. What the adapter replaces is in fp32."""
    cfg = engine.cfg
    base = build_mapped(lambda: build_base(cfg))[0] if chosen.pretrained else build_base(cfg)
    trained = {name.replace(".base_layer", "") for name, weight in engine.weights.items() if weight.requires_grad}
    trained |= {name.replace(ROW_CHANGES, ".weight") for name in trained}
    for name, weight in base.named_parameters(remove_duplicate=False):
        if name in trained:
            weight.data = weight.data.float()
    return base


def detach_adapters(model: Model) -> dict[nn.Module, list[Model]]:
    """Takes peft's layers out of the blocks, and gives them by the layer that they can still be merged into."""
    adapters = defaultdict(list)
    for name, layer in list(model.named_modules()):
        if isinstance(layer, BaseTunerLayer) and re.match(BLOCK, name):
            adapters[layer.get_base_layer()].append(layer)
            if not name.endswith(".base_layer"):  # Stacked experts have one around another.
                model.set_submodule(name, layer.get_base_layer())
    return adapters


def merged_weights(model: Model, adapters: dict[nn.Module, list[Model]]) -> Iterator[tuple[str, Tensor]]:
    """Each weight in fp32. The model lets go of it, and so is used up."""
    cpu = torch.device("cpu")
    for name, weight in model.named_parameters():
        if (layer := model.get_submodule(name.rpartition(".")[0])) in adapters:
            for own in layer.parameters():  # A page of a mapped file that is written to stays in memory.
                own.data = read_weight(own, cpu, torch.float32).clone()
            for adapter in adapters.pop(layer):
                adapter.float().merge()
        value, weight.data = read_weight(weight, cpu, torch.float32), torch.empty(()).expand(weight.shape)
        yield name, value


def merge_adapter(engine: TrainingEngine, adapter: str, folder: Path, build_base: Callable[..., Model]) -> None:
    base = base_for_merging(engine, build_base)
    tuned = PeftModel.from_pretrained(base, adapter, torch_device="cpu")
    adapters = detach_adapters(base)
    model = tuned.merge_and_unload()  # This is left with what lies outside the blocks.
    if model.can_generate():
        model.generation_config = engine.model.generation_config
    for name in model.config.sub_configs:
        if part := getattr(model.config, name):
            part.dtype = torch.float32
    save_in_shards(model, folder, merged_weights(model, adapters), torch.float32)
