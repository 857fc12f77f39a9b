"""Optional: ZeRO-2 in 16 bits sums each pass's gradients with fewer copies."""

from typing import Any

from torch import Tensor


def add_to_sum(total: Tensor | None, gradient: Tensor) -> None:
    if total is not None:  # The other ranks' shares have no sum here.
        total.add_(gradient)


def spare_gradient_copies(zero: Any, ranks: int) -> None:
    """DeepSpeed would widen each gradient in a copy, and on one device still pack it for the others and unpack it."""
    zero._add_to_grad_partition_buffer = add_to_sum  # A private name: if DeepSpeed drops it, only speed is lost.
    if ranks == 1:
        zero.reduce_scatter = False
