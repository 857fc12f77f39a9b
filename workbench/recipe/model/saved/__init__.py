"""A model/ folder, loaded for prediction."""

from .whole import load_saved

__all__ = ["load_saved"]
