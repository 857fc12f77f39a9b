from pathlib import Path
from typing import Any

import torch
from peft import PeftConfig, PeftModel
from transformers import AutoConfig, GenerationConfig

from ...config import Config
from ...kinds import Model
from ...objective.task import AutoModel
from ..own_code import register_own_code
from ..quantizing import keep_packing, quantization


def load_saved(cfg: Config) -> Model:
    settings, base_name = Path(cfg.model, "base"), PeftConfig.from_pretrained(cfg.model).base_model_name_or_path
    register_own_code(cfg, str(base_name))
    options: dict[str, Any] = {"config": AutoConfig.from_pretrained(settings), "dtype": torch.float32}
    options |= quantization(cfg)
    base = AutoModel.from_pretrained(base_name, ignore_mismatched_sizes=True, **options)
    keep_packing(base)
    if base.can_generate():
        base.generation_config = GenerationConfig.from_pretrained(settings)
    return PeftModel.from_pretrained(base, cfg.model).get_base_model()
