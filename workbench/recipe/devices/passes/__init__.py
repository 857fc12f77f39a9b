"""How a step's rows are cut into passes. `table` holds the examples at `indices`."""

from .padded import cut_passes

__all__ = ["cut_passes"]
