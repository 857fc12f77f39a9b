from pathlib import Path

import torch

from ...config import Config
from ...devices.strategy import Trainer
from .collect import collect_weights


def save_weights(cfg: Config, trainer: Trainer, folder: Path) -> None:
    model = trainer.model
    if weights := collect_weights(trainer, trained_only=False):
        # A tied weight goes in as one tensor under each of its names, which is how transformers knows it for one.
        first_names = {id(weight): name for name, weight in model.named_parameters()}
        weights |= {name: weights[first_names[id(w)]] for name, w in model.named_parameters(remove_duplicate=False)}
        model.save_pretrained(folder, state_dict=model.state_dict() | weights)
        model.config.dtype = torch.float32
        model.config.save_pretrained(folder)
