"""`save_weights` writes the model's own files. Every rank calls it, and rank 0 writes."""

from .whole import save_weights

__all__ = ["save_weights"]
