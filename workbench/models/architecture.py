"""Finds a model's config, checks the user's changes to it, and summarizes it."""

import copy
import sys
from pathlib import Path
from typing import Any

from transformers import CONFIG_MAPPING, AutoConfig, PreTrainedConfig
from transformers.dynamic_module_utils import get_class_from_dynamic_module
from transformers.models.auto.configuration_auto import CONFIG_MAPPING_NAMES

from ..errors import UserError, gist, hub_gist
from ..recipe.job.nested_config import merge_settings
from ..spec import Spec
from .facts import Architecture
from .families import kind_of, modality_of
from .overrides import Settings, check_overrides, place_overrides, text_configs, text_parts
from .shapes import shipped_shape


def read_config(spec: Spec, settings: Settings, revision: str | None) -> Any:
    """The config that those settings and the user's overrides make."""
    own_config = settings.get("auto_map", {}).get("AutoConfig")
    if own_config and spec.trust_remote_code:
        try:
            own_class = get_class_from_dynamic_module(own_config, spec.model, revision=revision)
            AutoConfig.register(settings["model_type"], own_class, exist_ok=True)
        except Exception as error:
            raise UserError(f"The code that comes with {spec.model} fails: {error}. Install what it needs.") from None
    # One that an earlier look-up registered is in CONFIG_MAPPING, but the script will not know it.
    elif settings.get("model_type") not in CONFIG_MAPPING_NAMES:
        fix = "It comes with code of its own. If you trust that, set trust_remote_code = true."
        raise UserError(
            f"transformers does not know the architecture of {spec.model} ({settings.get('model_type')!r}). "
            + (fix if own_config else "Choose another model, or upgrade transformers.")
        )
    if settings.get("quantization_config"):
        raise UserError(
            f"{spec.model} is stored quantized. Choose the original model, and set quantize to int8 or nf4."
        )
    try:
        stored = AutoConfig.for_model(**copy.deepcopy(settings))
    except Exception as error:
        reason = gist(" ".join(str(error).split()))
        raise UserError(f"transformers cannot make a config for {spec.model}: {reason} Choose another model.") from None
    check_overrides(stored, spec.model_overrides)
    try:
        overrides = place_overrides(stored, settings, spec.model_overrides)
        changed = merge_settings(settings, overrides) if text_parts(stored) else settings | overrides
        return AutoConfig.for_model(**copy.deepcopy(changed))
    except Exception as error:
        raise UserError(f"model_overrides do not suit {spec.model}: {error}") from None


def read_settings(spec: Spec) -> Settings:
    if spec.init == "random" and spec.model in CONFIG_MAPPING:
        return {"model_type": spec.model}
    if shape := shipped_shape(spec.model):
        return shape
    path = Path(spec.model)
    if path.is_absolute() and path.exists():
        if path.is_dir() and not (path / "config.json").exists():
            raise UserError(f"{path} has no config.json. Name a model's folder, or an adapter's.")
        if spec.init == "pretrained" and not [*path.glob("*.safetensors"), *path.glob("*.bin")]:
            raise UserError(f'{path} holds no weights. Set init = "random" to train from its config.')
    elif spec.model.startswith(("/", ".", "~")):
        raise UserError(f"There is no model at {spec.model}. Give a model's folder, or a hub name.")
    try:
        settings = PreTrainedConfig.get_config_dict(spec.model)[0]
    except Exception as error:
        raise UserError(
            f"Cannot get the model {spec.model!r}: {hub_gist(error)}. Check its name and the network; a gated or "
            "private model needs `hf auth login`."
        ) from None
    if not settings:
        fix = "Choose another. If it is an adapter, download it and name its folder."
        raise UserError(f"{spec.model} has no config.json, so it is not a transformers model. {fix}")
    return settings


def vocabulary_of(config: Any) -> int:
    """CANINE has no limit, since it hashes characters."""
    return getattr(config.get_text_config(), "vocab_size", None) or sys.maxsize


def summarize(name: str, config: Any) -> Architecture:
    kind = kind_of(name, config)
    positions = getattr(config.get_text_config(), "max_position_embeddings", None)
    if positions and ("roberta" in config.model_type or config.model_type in ("mpnet", "camembert")):
        positions -= 2  # These number their positions from after the padding index.
    settings = [item for part in text_configs(config) for item in part.to_dict().items()]
    return Architecture(
        config.model_type,
        kind,
        max_positions=positions if positions and positions > 0 else None,
        layerdrop_keys=[key for key, value in settings if "layerdrop" in key and value],
        multimodal=modality_of(config),
        nested_config=bool(text_parts(config)),
        rescales_beyond=_rescaling_length(config.get_text_config()),
    )


def _rescaling_length(config: Any) -> int | None:
    rope = getattr(config, "rope_parameters", None) or {}
    if rope.get("rope_type") == "longrope":
        return rope.get("original_max_position_embeddings")
    return config.max_position_embeddings if rope.get("rope_type") == "dynamic" else None
