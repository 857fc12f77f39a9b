"""The model as training starts from it."""

from typing import Any

import torch

from ..config import Config
from ..kinds import Model
from .quantizing import keep_packing, quantization
from .tuning import choose_trained
from .weights import load_weights


def build_model(cfg: Config, **options: Any) -> Model:
    torch.manual_seed(cfg.seed)
    options |= quantization(cfg)
    model = load_weights(cfg, **options)
    keep_packing(model)
    choose_trained(cfg, model)
    return model
