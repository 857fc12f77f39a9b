"""Loading a model that is about to be sharded."""

import copy
from collections.abc import Callable

import torch
from lightning.fabric import Fabric
from torch import nn

from ..choices import chosen
from ..common import Model
from ..job.config import Config


def load_on_rank_zero(cfg: Config, fabric: Fabric, build: Callable[[Config], Model]) -> Model:
    """Only rank 0 reads the weights. The strategy then sends them out and shards them, a piece at a time.

    The other ranks get a copy of rank 0's model with empty weights. One that they built on the meta device would
    differ: its rotary buffers would be unset, and Flan-T5's separate head would be tied to the embedding.
    """
    if fabric.is_global_zero:
        model = build(cfg)
        shapes = {id(weight): nn.Parameter(weight.to("meta"), weight.requires_grad) for weight in model.parameters()}
        fabric.broadcast(copy.deepcopy(model, shapes))
        return model
    empty: Model = fabric.broadcast(None)
    for weight in empty.parameters():
        # Memory that is never written to takes no room.
        torch.utils.swap_tensors(weight, nn.Parameter(torch.empty_like(weight, device="cpu"), weight.requires_grad))
    return empty


def load_weights(cfg: Config, fabric: Fabric, build: Callable[[Config], Model]) -> Model:
    if chosen.loads_on_every_rank:
        with fabric.rank_zero_first(local=True):
            return build(cfg)
    else:
        return load_on_rank_zero(cfg, fabric, build)
