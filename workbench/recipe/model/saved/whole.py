import torch

from ...config import Config
from ...kinds import Model
from ...objective.task import AutoModel


def load_saved(cfg: Config) -> Model:
    return AutoModel.from_pretrained(cfg.model, dtype=torch.float32)
