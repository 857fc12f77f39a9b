"""Finds a model's config, checks the user's changes to it, and summarizes it."""

from pathlib import Path
from typing import Any

from transformers import CONFIG_MAPPING, AutoConfig, PreTrainedConfig
from transformers.dynamic_module_utils import get_class_from_dynamic_module
from transformers.models.auto.configuration_auto import CONFIG_MAPPING_NAMES
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES, MODEL_FOR_MASKED_LM_MAPPING_NAMES

from ..errors import UserError
from ..recipe.runtime.config_keys import known_config_keys
from ..spec import Spec, suggestion
from ..tasks.task import Kind
from .facts import T5_FAMILY, Architecture
from .shapes import shipped_shape

DECODERS = MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.keys() - MODEL_FOR_MASKED_LM_MAPPING_NAMES.keys()


def read_config(spec: Spec) -> Any:
    settings = _read_settings(spec)
    own_config = settings.get("auto_map", {}).get("AutoConfig")
    if own_config and spec.trust_remote_code:
        try:
            AutoConfig.register(settings["model_type"], get_class_from_dynamic_module(own_config, spec.model), True)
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
    known = known_config_keys(settings)
    for key in spec.model_overrides:
        if key not in known:
            raise UserError(
                f"A {settings['model_type']} config has no key {key!r}.{suggestion(key, known)} Fix model_overrides."
            )
    try:
        settings.update(spec.model_overrides)
        return AutoConfig.for_model(**settings)
    except Exception as error:
        raise UserError(f"model_overrides do not suit {spec.model}: {error}") from None


def _read_settings(spec: Spec) -> dict[str, Any]:
    if spec.init == "random" and spec.model in CONFIG_MAPPING:
        return {"model_type": spec.model}
    if shape := shipped_shape(spec.model):
        return shape
    path = Path(spec.model)
    if path.is_absolute() and path.exists():
        if path.is_dir() and not (path / "config.json").exists():
            fix = (
                "Train it with merge = true first"
                if (path / "adapter_config.json").exists()
                else "Name a model's folder"
            )
            raise UserError(f"{path} has no config.json. {fix}.")
        if spec.init == "pretrained" and not [*path.glob("*.safetensors"), *path.glob("*.bin")]:
            raise UserError(f'{path} holds no weights. Set init = "random" to train from its config.')
    elif spec.model.startswith(("/", ".", "~")):
        raise UserError(f"There is no model at {spec.model}. Give a model's folder, or a hub name.")
    try:
        settings = PreTrainedConfig.get_config_dict(spec.model)[0]
    except Exception as error:
        raise UserError(
            f"Cannot get the model {spec.model!r}. Check its name and the network; a gated or private model needs "
            f"`hf auth login`. ({str(error).strip().splitlines()[0]})"
        ) from None
    if not settings:
        raise UserError(f"{spec.model} has no config.json, so it is not a transformers model. Choose another.")
    return settings


def summarize(config: Any) -> Architecture:
    kind: Kind = "encoder"
    if config.is_encoder_decoder or config.model_type in T5_FAMILY:
        kind = "encoder_decoder"
    elif config.model_type in DECODERS or "AutoModelForCausalLM" in getattr(config, "auto_map", {}):
        kind = "decoder"
    positions = getattr(config, "max_position_embeddings", None)
    if positions and ("roberta" in config.model_type or config.model_type in ("mpnet", "camembert")):
        positions -= 2  # These number their positions from after the padding index.
    layerdrop = [key for key, value in config.to_dict().items() if "layerdrop" in key and value]
    return Architecture(config.model_type, kind, positions if positions and positions > 0 else None, layerdrop)
