"""Short names for the types that every part uses."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

Model = Any  # Any transformers model: they share conventions, not a typed interface.
Tokenizer = Any
Columns = dict[str, list[Any]]
Batch = dict[str, Tensor]
Work = Callable[[Model, Batch], Tensor]

# Of the weights that the model runs on. In fp8 they are narrowed further for each product.
DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16, "fp8": torch.bfloat16}
IGNORE = -100  # The label of a token that is not trained on.
HEAD = r"\b(classifier|pre_classifier|classification_head|score)\."
