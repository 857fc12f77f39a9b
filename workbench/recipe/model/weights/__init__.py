"""The starting weights. `load_weights` gives the model, and the names of the weights that no checkpoint gave it."""

from .pretrained import load_weights

__all__ = ["load_weights"]
