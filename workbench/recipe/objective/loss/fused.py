from torch import Tensor
from torch.nn.functional import cross_entropy, pad

from ...kinds import Model
from ..compiling import compiled


def head_losses(hidden: Tensor, weight: Tensor, bias: Tensor | None, labels: Tensor) -> Tensor:
    """Compiled as one, the fp32 logits are never stored. Tensor cores want a vocabulary that is a multiple of 64."""
    words = weight.size(0)
    logits = (hidden.flatten(0, 1) @ pad(weight, (0, 0, 0, -words % 64)).T)[:, :words].float()
    logits = logits if bias is None else logits + bias
    return cross_entropy(logits, labels.flatten(), reduction="none").view_as(labels)


fused_head_losses = compiled(head_losses)


def token_losses(model: Model, labels: Tensor, **inputs: Tensor) -> Tensor:
    """For one call the head returns losses in place of logits, so all that the model does before it still runs."""
    head = model.get_output_embeddings()
    head.forward = lambda hidden: fused_head_losses(hidden, head.weight, head.bias, labels)
    try:
        return model(**inputs, use_cache=False).logits
    finally:
        del head.forward
