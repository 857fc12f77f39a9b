"""Where the validation rows come from."""

from .shuffled import load_splits

__all__ = ["load_splits"]
