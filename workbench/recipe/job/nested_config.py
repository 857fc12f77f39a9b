"""Changes to a config that holds other configs, such as a `text_config`."""

from typing import Any


def merge_settings(old: dict[str, Any], new: dict[str, Any]) -> dict[str, Any]:
    """A change to a nested config leaves the rest of that config as it is."""
    nested = [key for key in new if isinstance(new[key], dict) and isinstance(old.get(key), dict)]
    return old | new | {key: merge_settings(old[key], new[key]) for key in nested}
