"""Optional: Python code that comes with the model."""

from typing import Any

from transformers import AutoConfig, PreTrainedConfig
from transformers.dynamic_module_utils import get_class_from_dynamic_module

from ..config import Config
from ..objective.task import AutoModel


def register_own_code(cfg: Config, name: str) -> None:
    """The model's classes then load like transformers' own, and their files are saved with the weights."""
    classes = PreTrainedConfig.get_config_dict(name)[0].get("auto_map", {})
    if cfg.trust_remote_code and AutoModel.__name__ in classes:
        config: Any = get_class_from_dynamic_module(classes["AutoConfig"], name)
        model: Any = get_class_from_dynamic_module(classes[AutoModel.__name__], name)
        config.register_for_auto_class()
        model.register_for_auto_class(AutoModel.__name__)
        AutoConfig.register(config.model_type, config, exist_ok=True)
        AutoModel.register(config, model, exist_ok=True)
