"""Optional: the user's own keys for DeepSpeed."""

from typing import Any


def add_settings(config: dict[str, Any], settings: dict[str, Any]) -> None:
    for key, value in settings.items():
        if isinstance(value, dict) and key in config:
            config[key] = dict(config[key])  # The two offloads may share one table.
            add_settings(config[key], value)
        else:
            config[key] = value
