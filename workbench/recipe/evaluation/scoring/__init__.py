"""`assess` gives some rows' metrics, and their predictions by column. Rows with no target get only the latter."""

from .classes import assess

__all__ = ["assess"]
