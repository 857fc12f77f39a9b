import re
from typing import Any

import torch
from transformers import PreTrainedConfig

from ...config import Config
from ...kinds import Model
from ...objective.task import AutoModel
from ..fresh_head import calm_new_head
from ..model_config import build_config
from ..tuning import remember_new_weights


def load_weights(cfg: Config, **options: Any) -> Model:
    config = build_config(cfg, PreTrainedConfig.get_config_dict(cfg.model)[0])
    options = {"dtype": torch.float32, "ignore_mismatched_sizes": True, "output_loading_info": True, **options}
    model, report = AutoModel.from_pretrained(cfg.model, config=config, **options)
    new = {*report["missing_keys"], *(name for name, *_ in report["mismatched_keys"])}
    if lost := sorted(name for name in new if re.search(r"\.\d+\.|embed|shared|wte|wpe", name)):
        raise ValueError(f"{cfg.model} has no weights that fit {lost[0]}. Drop the config changes, or use init=random.")
    calm_new_head(model, new)
    remember_new_weights(model, new)
    return model
