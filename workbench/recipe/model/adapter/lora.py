from peft import LoraConfig, PeftConfig
from torch import nn
from transformers.pytorch_utils import Conv1D

from ...config import Config
from ...kinds import Model
from ..blocks import find_blocks


def adapter_config(cfg: Config, model: Model) -> PeftConfig:
    """Every linear layer of every block, found by its type, so that no architecture's names are missed."""
    layers = {
        name: module
        for prefix, block in find_blocks(model).items()
        for name, module in block.named_modules(prefix=prefix)
        if isinstance(module, nn.Linear | Conv1D)
    }
    transposed = any(isinstance(module, Conv1D) for module in layers.values())
    return LoraConfig(r=cfg.lora_rank, lora_alpha=cfg.lora_alpha, target_modules=[*layers], fan_in_fan_out=transposed)
