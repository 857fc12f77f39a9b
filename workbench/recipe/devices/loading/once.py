import copy

import torch
from lightning.fabric import Fabric
from torch import nn

from ...config import Config
from ...kinds import Model
from ...model.building import build_model


def load_model(cfg: Config, fabric: Fabric) -> Model:
    """Only rank 0 reads the weights; the strategy then sends them out and shards them, a piece at a time.

    The other ranks get a hollow copy of rank 0's model. One that they built on the meta device would differ: its
    rotary buffers would be unset, and Flan-T5's separate head would be tied to the embedding.
    """
    if fabric.is_global_zero:
        model = build_model(cfg)
        shapes = {id(weight): nn.Parameter(weight.to("meta"), weight.requires_grad) for weight in model.parameters()}
        fabric.broadcast(copy.deepcopy(model, shapes))
        return model
    hollow: Model = fabric.broadcast(None)
    for weight in hollow.parameters():
        # Memory that is never written to takes no room.
        torch.utils.swap_tensors(weight, nn.Parameter(torch.empty_like(weight, device="cpu"), weight.requires_grad))
    return hollow
