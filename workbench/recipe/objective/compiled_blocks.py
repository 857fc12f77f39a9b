"""Optional: the blocks compiled."""

import torch

from ..config import Config
from ..kinds import Model
from ..model.blocks import find_blocks
from .compiling import compiled


def compile_blocks(cfg: Config, model: Model) -> None:
    """Like blocks share one graph, which compiles in a fraction of the time that the whole model would take."""
    # Past the limit a block silently runs uncompiled. T5 has six kinds, each with and without a mask.
    torch._dynamo.config.recompile_limit = 32
    for block in find_blocks(model).values():
        block.forward = compiled(block.forward, dynamic=not cfg.fixed_length)
