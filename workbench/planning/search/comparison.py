"""Every strategy side by side, and how far each can be pushed."""

from bisect import bisect_left
from collections.abc import Callable
from dataclasses import dataclass, replace

from ...memory.profile import Shape
from ...memory.setup import Setup
from .auto import best_for, checkpointing_choices, layouts
from .fit import Estimator, Fit

MOST_ROWS = 4096
MOST_TOKENS = 2**17  # For a model whose positions have no limit.


@dataclass(frozen=True)
class Option:
    fit: Fit  # Its fastest set-up that fits, or else its smallest.
    largest_micro_batch: int  # At the job's length. 0 if not even one row fits.
    longest_input: int  # At a micro-batch size of 1. An encoder-decoder's target grows in step.


def compare(estimator: Estimator, positions: int | None) -> list[Option]:
    """Both limits count on activation checkpointing, unless the spec turns it off."""
    options = []
    for strategy, offload in layouts(estimator):
        if estimator.gpus or offload == "none":
            smallest = estimator.setup(strategy, offload, checkpointing_choices(estimator)[-1], 1)
            rows, length = largest_micro_batch(estimator, smallest), longest_input(estimator, smallest, positions)
            if (best := best_for(estimator, strategy, offload)).fits:
                # A step without gradient accumulation keeps no sum, and may fit where smaller micro-batches do not.
                rows, length = max(rows, best.setup.shape.rows), max(length, best.setup.shape.length)
            options.append(Option(best, rows, length))
    return options


def largest_micro_batch(estimator: Estimator, setup: Setup) -> int:
    def fits(rows: int) -> bool:
        return estimator.estimate(estimator.setup(setup.strategy, setup.offload, setup.checkpointing, rows)).fits

    return _largest(fits, MOST_ROWS)


def longest_input(estimator: Estimator, setup: Setup, positions: int | None) -> int:
    def fits(length: int) -> bool:
        shape = Shape(setup.shape.rows, length, length * estimator.limits.target_length // estimator.limits.length)
        return estimator.estimate(replace(setup, shape=shape, generated=2 * length * bool(setup.generated))).fits

    return _largest(fits, positions or MOST_TOKENS)


def _largest(fits: Callable[[int], bool], most: int) -> int:
    if not fits(1):
        return 0
    return most if fits(most) else bisect_left(range(1, most + 1), True, key=lambda size: not fits(size))
