"""A classifier's or regressor's head."""

from .own import AutoModel, row_logits

__all__ = ["AutoModel", "row_logits"]
