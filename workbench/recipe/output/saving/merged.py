import tempfile
from pathlib import Path

import torch
from peft import PeftModel

from ...config import Config
from ...devices.strategy import Trainer
from ...model.weights import load_weights
from .adapter_files import save_adapter


def save_weights(cfg: Config, trainer: Trainer, folder: Path) -> None:
    """The adapter is merged into a fresh fp32 base: the one in training is sharded, rounded or quantized."""
    with tempfile.TemporaryDirectory() as adapter:
        save_adapter(cfg, trainer, Path(adapter))
        if trainer.fabric.is_global_zero:
            torch.manual_seed(cfg.seed)
            model = PeftModel.from_pretrained(load_weights(cfg), adapter, torch_device="cpu").merge_and_unload()
            if model.can_generate():
                model.generation_config = trainer.model.generation_config
            model.save_pretrained(folder)
