"""Optional: the frozen weights in 8 or 4 bits."""

from typing import Any

import torch
from transformers import BitsAndBytesConfig

from ..config import Config
from ..kinds import DTYPES, Model


def quantization(cfg: Config) -> dict[str, Any]:
    """Four-bit weights are packed in the model's own dtype, which lets FSDP and ZeRO-3 shard them like any other."""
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


def keep_packing(model: Model) -> None:
    """On some CPUs bitsandbytes repacks its weights for good at the first evaluation, after which none can train."""
    for module in model.modules():
        if hasattr(module, "support_avx512bf16_for_cpu"):
            module.support_avx512bf16_for_cpu = False
