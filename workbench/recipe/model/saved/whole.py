import torch

from ...config import Config
from ...kinds import Model
from ...objective.task import AutoModel
from ..own_code import register_own_code


def load_saved(cfg: Config) -> Model:
    register_own_code(cfg, cfg.model)
    return AutoModel.from_pretrained(cfg.model, dtype=torch.float32)
