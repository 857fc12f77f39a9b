from typing import Any

import torch
from torch import nn
from transformers import CONFIG_MAPPING, PreTrainedConfig

from ...config import Config
from ...kinds import Model
from ...objective.task import AutoModel
from ..fresh_head import calm_new_head
from ..model_config import build_config


def load_weights(cfg: Config, **options: Any) -> Model:
    """Random weights, from an architecture's name or a config. The seed gives the same ones again."""
    named = cfg.model in CONFIG_MAPPING
    settings = {"model_type": cfg.model} if named else PreTrainedConfig.get_config_dict(cfg.model)[0]
    model = AutoModel.from_config(build_config(cfg, settings), dtype=torch.float32, **options)
    head, tied = model.get_output_embeddings(), (settings | cfg.model_overrides).get("tie_word_embeddings", True)
    if not tied and head is not None and head.weight is model.get_input_embeddings().weight:
        # transformers ties the head of Flan-T5 and mT5 whatever their configs say.
        head.weight = nn.Parameter(torch.randn_like(head.weight) * head.in_features**-0.5)
    calm_new_head(model, set(model.state_dict()))
    return model
