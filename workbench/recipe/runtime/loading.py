"""Which ranks read the model's weights."""

import copy
from collections.abc import Callable
from pathlib import Path

import torch
from lightning.fabric import Fabric
from torch import nn

from ..choices import chosen
from ..common import Model
from ..job.config import Config
from .mapping import build_mapped
from .quantizing import use_quantized_layers


def share_shapes(fabric: Fabric, model: Model | None) -> Model:
    """The other ranks get a copy of rank 0's model with empty weights. The strategy sends them out, one at a time.

    One that they built on the meta device would differ: its rotary buffers would be unset, and Flan-T5's separate
    head would be tied to the embedding.
    """
    if model is not None:
        model.only_rank_zero_has_weights = True
        shapes = {id(weight): nn.Parameter(weight.to("meta"), weight.requires_grad) for weight in model.parameters()}
        fabric.broadcast(copy.deepcopy(model, shapes))
        return model
    empty: Model = fabric.broadcast(None)
    for weight in empty.parameters():
        # Memory that is never written to takes no room.
        torch.utils.swap_tensors(weight, nn.Parameter(torch.empty_like(weight, device="cpu"), weight.requires_grad))
    return empty


def is_on_every_node(cfg: Config, fabric: Fabric) -> bool:
    """A model on the hub is, and one in a folder may not be."""
    here = any(Path(cfg.model).glob("*.safetensors"))
    count = torch.tensor(float(here), device=fabric.device)
    torch.distributed.all_reduce(count)
    return count.item() in (0, fabric.world_size)


def load_weights(cfg: Config, fabric: Fabric, build: Callable[[Config], Model]) -> Model:
    """Pretrained weights stay in their files until the strategy places them."""

    def load() -> tuple[Model, bool]:
        return build_mapped(lambda: build(cfg)) if chosen.pretrained else (build(cfg), False)

    if chosen.loads_on_every_rank:
        with fabric.rank_zero_first(local=True):  # Each node downloads it once.
            model, _ = load()
        if chosen.quantized:
            use_quantized_layers(cfg, model)
        return model
    else:
        if chosen.strategy == "fsdp":
            model, mapped = load() if fabric.is_global_zero else (None, False)
            if fabric.broadcast(mapped) and is_on_every_node(cfg, fabric):
                with fabric.rank_zero_first(local=True):
                    return model or load()[0]
            return share_shapes(fabric, model)
        else:
            # DeepSpeed sends out rank 0's weights in any case.
            return share_shapes(fabric, load()[0] if fabric.is_global_zero else None)
