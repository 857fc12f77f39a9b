"""Where a config keeps the settings of its text side, and how changes get there."""

from collections.abc import Iterator
from typing import Any, TypeAlias

from ..errors import RefusalError
from ..recipe.job.nested_config import merge_settings
from ..recipe.runtime.config_keys import keys_of
from ..spec import suggestion

Settings: TypeAlias = dict[str, Any]
TEXT_PARTS = ("text_config", "encoder", "decoder")


def text_parts(config: Any) -> dict[str, Any]:
    """The configs directly inside this one that describe its text side."""
    return {name: part for name in TEXT_PARTS if name in config.sub_configs and (part := getattr(config, name, None))}


def text_configs(config: Any) -> Iterator[Any]:
    """The config itself, and those of its text side at any depth."""
    yield config
    for part in text_parts(config).values():
        yield from text_configs(part)


def check_overrides(config: Any, overrides: Settings, is_top: bool = True) -> None:
    known = {key for part in text_configs(config) for key in keys_of(part)}
    for key, value in overrides.items():
        if key not in known:
            raise RefusalError(
                f"A {config.model_type} config has no key {key!r}.{suggestion(key, known)} Fix model_overrides.",
                **({"model_overrides": {k: v for k, v in overrides.items() if k in known}} if is_top else {}),
            )
        if key in text_parts(config) and isinstance(value, dict):
            check_overrides(getattr(config, key), value, is_top=False)


def place_overrides(config: Any, settings: Settings, overrides: Settings) -> Settings:
    """Each key goes to every config of the text side that has it. `settings` is what `config` was made from."""
    parts = text_parts(config)
    # An older config.json, such as Qwen2-VL's, is flat, and transformers hands its keys down to the nested config.
    is_flat = parts.keys().isdisjoint(settings) and "hidden_size" in settings
    if not parts or is_flat:
        spelled_out = [value for key, value in overrides.items() if key in parts and isinstance(value, dict)]
        flat = {key: value for key, value in overrides.items() if key not in parts}
        return flat | {key: value for part in spelled_out for key, value in part.items()}
    inside = {name: {key for inner in text_configs(part) for key in keys_of(inner)} for name, part in parts.items()}
    only_inside = set().union(*inside.values()) - keys_of(config)
    placed = {key: value for key, value in overrides.items() if key not in only_inside}
    for name, part in parts.items():
        own = {key: value for key, value in overrides.items() if key in inside[name] and key not in config.sub_configs}
        if own := merge_settings(own, overrides.get(name) or {}):
            placed[name] = place_overrides(part, settings.get(name) or {}, own)
    return placed
