"""The memory of the sliced loss, which stops growing with the micro-batch and so is no polynomial."""

import math
from dataclasses import dataclass

from ..recipe.runtime.sizes import loss_slices
from .profile import Moment, Shape


@dataclass(frozen=True)
class LossMoment(Moment):
    """The moment at which one slice's logits exist, beside what is `live`."""

    vocabulary: int
    head_size: int
    head_trains: bool
    has_gradients: bool

    def slice_bytes(self, shape: Shape, itemsize: int, compiled: bool) -> float:
        """As if every token were trained."""
        tokens = math.ceil(shape.filled * shape.rows * (shape.target_length or shape.length))
        compiled = compiled and self.has_gradients  # Evaluation is not compiled.
        logits = tokens * self.vocabulary / loss_slices(tokens, self.vocabulary, compiled, self.head_trains)
        # Compiled, there are the logits and their gradient. Otherwise the softmax and its gradients are kept in fp32.
        per_logit = 2 * itemsize if compiled else itemsize + (12 if self.has_gradients else 4 + 4 * (itemsize < 4))
        return logits * per_logit + itemsize * self.head_size * (self.vocabulary % 8 > 0)


def size_at(moment: Moment, shape: Shape, itemsize: int, traced_itemsize: int, compiled: bool) -> float:
    logits = moment.slice_bytes(shape, itemsize, compiled) if isinstance(moment, LossMoment) else 0
    return itemsize / traced_itemsize * shape.size(moment.live) + logits
