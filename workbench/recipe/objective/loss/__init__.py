"""A language model's loss at each position."""

from .plain import token_losses

__all__ = ["token_losses"]
