"""What the model learns: `AutoModel`, the class that builds it, and `row_losses`, each row's summed loss."""

from .seq2seq import AutoModel, row_losses

__all__ = ["AutoModel", "row_losses"]
