"""The starting weights."""

from .pretrained import load_weights

__all__ = ["load_weights"]
