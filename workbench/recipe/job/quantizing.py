"""A frozen base in int8 or nf4."""

from typing import Any

import torch
from transformers import BitsAndBytesConfig

from ..common import DTYPES
from .config import Config

# These are neither adapted nor quantized. A fused kernel reads their weights directly, or they are no plain product.
SPECIAL_LINEAR = r".*\.((mixer|mamba)\.(out|x|dt)_proj|router(\.classifier)?|indexer\..*|o_a_proj)$"


def quantization_options(cfg: Config) -> dict[str, Any]:
    """Four-bit weights are stored in the model's own dtype, which lets FSDP and ZeRO-3 shard them like any other."""
    dtype = DTYPES[cfg.precision]
    config = BitsAndBytesConfig(
        load_in_8bit=cfg.quantize == "int8",
        load_in_4bit=cfg.quantize == "nf4",
        bnb_4bit_quant_type="nf4",
        bnb_4bit_compute_dtype=dtype,
        bnb_4bit_quant_storage=dtype,
        llm_int8_skip_modules=[r"(.*\.)?(lm_head|(pre_)?classifier|classification_head|score|pooler)", SPECIAL_LINEAR],
    )
    device = torch.cuda.current_device() if torch.cuda.is_available() else "cpu"
    return {"quantization_config": config, "dtype": dtype, "device_map": {"": device}}
