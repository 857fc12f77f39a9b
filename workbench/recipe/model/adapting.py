"""Optional: the adapter put into the model."""

from peft import inject_adapter_in_model

from ..config import Config
from ..kinds import Model
from .adapter import adapter_config


def add_adapter(cfg: Config, model: Model) -> None:
    inject_adapter_in_model(adapter_config(cfg, model), model)
