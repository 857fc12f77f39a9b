"""Types and constants that the job and the runtime both use."""

from typing import Any, TypeAlias

import torch
from torch import Tensor

Model: TypeAlias = Any  # Any transformers model. They share conventions, but no typed interface.
Tokenizer: TypeAlias = Any
Columns: TypeAlias = dict[str, list[Any]]
Batch: TypeAlias = dict[str, Tensor]
Metrics: TypeAlias = dict[str, float]
Group: TypeAlias = dict[str, Any]  # A parameter group, as torch's optimizers take it.

# The dtype of the weights in each precision. In fp8 they are cast further for each matrix product.
DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16, "fp8": torch.bfloat16}
IGNORE = -100  # The label of a token that is not trained on.
# Matches the names of a multimodal model's towers for images and audio, and of what projects their output.
TOWER = "vision|visual|image|video|audio|projector|connector|aligner|merger|resampler|vqmodel|view_separator"
BLOCK = rf"(?:(?!\d|\w*(?:{TOWER}))\w+\.)+\d+"  # The name of a block of the text side, such as model.layers.7.
HEAD = r"\b(classifier|pre_classifier|classification_head|score)\."  # Matches the weights of a classification head.
# These are neither adapted nor quantized. A fused kernel reads their weights directly, or they are no plain product.
SPECIAL_LINEAR = r".*\.((mixer|mamba)\.(out|x|dt)_proj|router(\.classifier)?|indexer\..*|o_a_proj)$"
