"""Parameter-efficient fine-tuning: adapters, biases and norms, on a base that may be quantized."""

import re
from typing import Any

import torch
from peft import IA3Config, LoraConfig, inject_adapter_in_model
from torch import nn
from transformers import BitsAndBytesConfig
from transformers.pytorch_utils import Conv1D

from ..choices import chosen
from ..common import BLOCK, DTYPES, HEAD, Model
from .config import Config
from .model import build_model


def quantization_options(cfg: Config) -> dict[str, Any]:
    """Four-bit weights are stored in the model's own dtype, which lets FSDP and ZeRO-3 shard them like any other."""
    dtype = DTYPES[cfg.precision]
    config = BitsAndBytesConfig(
        load_in_8bit=cfg.quantize == "int8",
        load_in_4bit=cfg.quantize == "nf4",
        bnb_4bit_quant_type="nf4",
        bnb_4bit_compute_dtype=dtype,
        bnb_4bit_quant_storage=dtype,
        llm_int8_skip_modules=[r"(.*\.)?(lm_head|(pre_)?classifier|classification_head|score|pooler)"],
    )
    device = torch.cuda.current_device() if torch.cuda.is_available() else "cpu"
    return {"quantization_config": config, "dtype": dtype, "device_map": {"": device}}


def add_adapter(cfg: Config, model: Model) -> None:
    if chosen.adapter == "lora":
        # Every linear layer of every block is found by its type, so that no architecture's names are missed.
        linear = {name: layer for name, layer in model.named_modules() if isinstance(layer, nn.Linear | Conv1D)}
        targets = [name for name in linear if re.match(BLOCK, name)]
        transposed = any(isinstance(linear[name], Conv1D) for name in targets)
        lora = LoraConfig(r=cfg.lora_rank, lora_alpha=cfg.lora_alpha, target_modules=targets, fan_in_fan_out=transposed)
        inject_adapter_in_model(lora, model)
    else:
        # peft knows each architecture's keys, values and feed-forward layers.
        transposed = any(isinstance(layer, Conv1D) for layer in model.modules())
        inject_adapter_in_model(IA3Config(fan_in_fan_out=transposed), model)


def build_tuned_model(cfg: Config) -> Model:
    """The model with most of its weights frozen. A classification head always trains."""
    model = build_model(cfg, **quantization_options(cfg)) if chosen.quantized else build_model(cfg)
    trained = [weight for name, weight in model.named_parameters() if re.search(HEAD, name)]
    if chosen.pretrained:
        # So does any other weight that the checkpoint lacked.
        trained += [weight for name, weight in model.named_parameters() if name in model.new_weights]
    if chosen.trains_biases:
        # T5's only bias is its table of relative positions.
        trained += [weight for name, weight in model.named_parameters() if "bias" in name]
    if chosen.trains_norms:
        # Norms are found by their class's name, since T5's and Llama's RMS norms are no nn.LayerNorm.
        norms = [layer for layer in model.modules() if "Norm" in type(layer).__name__]
        trained += [weight for layer in norms for weight in layer.parameters()]
    model.requires_grad_(False)
    if chosen.adapter:
        add_adapter(cfg, model)
    for weight in trained:
        weight.requires_grad_(True)
    for weight in model.parameters():
        if weight.is_floating_point() and not weight.requires_grad:  # In fp32 the base might not fit the device.
            weight.data = weight.data.to(DTYPES[cfg.precision])
    return model
