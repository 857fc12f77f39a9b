"""Which ranks read the weights."""

from .everywhere import load_model

__all__ = ["load_model"]
