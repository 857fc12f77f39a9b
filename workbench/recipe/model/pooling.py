"""Optional: the pooling, kept in the config so that it is saved with the model."""

from typing import Any

from ..config import Config


def record_pooling(cfg: Config, config: Any) -> None:
    config.pooling = cfg.pooling
