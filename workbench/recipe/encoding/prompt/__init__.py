"""A row's columns as the one or two texts that the model reads."""

from .prefix import fill_prompt

__all__ = ["fill_prompt"]
