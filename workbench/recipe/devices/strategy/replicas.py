from typing import Any

from lightning.fabric.strategies import DDPStrategy

from ...config import Config


def build_strategy(cfg: Config, world_size: int, **options: Any) -> DDPStrategy:
    # Some architectures hold weights that a task never uses, and DDP would wait for their gradients.
    return DDPStrategy(find_unused_parameters=True, broadcast_buffers=False, **options)
