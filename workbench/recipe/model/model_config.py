"""The model's config, with the job's changes."""

from typing import Any

from transformers import AutoConfig

from ..config import Config
from .dropout import set_dropout
from .label_names import name_labels
from .pooling import record_pooling


def build_config(cfg: Config, settings: dict[str, Any]) -> Any:
    """Changes go in before the config is made, so that the values derived from them follow."""
    config = AutoConfig.for_model(**settings | cfg.model_overrides)
    name_labels(cfg, config)
    record_pooling(cfg, config)
    set_dropout(cfg, config)
    return config
