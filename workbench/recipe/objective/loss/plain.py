from torch import Tensor
from torch.nn.functional import cross_entropy

from ...kinds import Model


def token_losses(model: Model, labels: Tensor, **inputs: Tensor) -> Tensor:
    logits = model(**inputs, use_cache=False).logits
    return cross_entropy(logits.flatten(0, 1).float(), labels.flatten(), reduction="none").view_as(labels)
