"""Optional: the blocks compiled."""

from ..config import Config
from ..kinds import Model
from ..model.blocks import find_blocks
from .compiling import compiled


def compile_blocks(cfg: Config, model: Model) -> None:
    """Like blocks share one graph, which compiles in a fraction of the time that the whole model would take."""
    for block in find_blocks(model).values():
        block.forward = compiled(block.forward, dynamic=not cfg.fixed_length)
