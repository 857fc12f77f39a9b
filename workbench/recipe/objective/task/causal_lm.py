from typing import Any

from torch import Tensor
from torch.nn.functional import pad
from transformers import AutoModelForCausalLM

from ...kinds import IGNORE, Batch, Model
from ..loss import token_losses

AutoModel: Any = AutoModelForCausalLM


def row_losses(model: Model, batch: Batch) -> Tensor:
    """Padding comes last, where no real token looks, so there is no mask and the fastest attention kernel runs."""
    following = pad(batch["labels"][:, 1:], (0, 1), value=IGNORE)
    return token_losses(model, following, input_ids=batch["input_ids"]).sum(1)
