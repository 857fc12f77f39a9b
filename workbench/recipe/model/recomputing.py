"""Optional: activation checkpointing."""

import math

from ..config import Config
from ..kinds import Model
from .blocks import find_blocks


def checkpoint_activations(cfg: Config, model: Model) -> None:
    """The reentrant kind would silently drop the gradients of adapters above frozen embeddings."""
    model.gradient_checkpointing_enable(gradient_checkpointing_kwargs={"use_reentrant": False})
    blocks: list[Model] = list(find_blocks(model).values())
    for place, block in enumerate(blocks):  # Those that are spared lie evenly among the rest.
        if math.ceil(place * cfg.recomputed_share) >= (place + 1) * cfg.recomputed_share:
            block.gradient_checkpointing = False
