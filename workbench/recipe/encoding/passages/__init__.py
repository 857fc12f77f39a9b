"""Text with no target, as tokens."""

from .documents import passages

__all__ = ["passages"]
