"""Which kind of text model an architecture is, going by the classes that transformers has for it."""

import re
from typing import Any

from transformers import MODEL_MAPPING
from transformers.models.auto import modeling_auto as auto

from ..errors import UserError
from ..recipe.common import TOWER
from ..recipe.runtime.layers import RECURRENT
from ..tasks.task import Kind
from .facts import T5_FAMILY

IMAGE_TEXT = auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES.keys()
MULTIMODAL = IMAGE_TEXT | auto.MODEL_FOR_MULTIMODAL_LM_MAPPING_NAMES.keys()
MASKED = auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES.keys()
CAUSAL = auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.keys()
SEQ2SEQ = auto.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES.keys()
CLASSIFIERS = auto.MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING_NAMES.keys()
TOKEN_CLASSIFIERS = auto.MODEL_FOR_TOKEN_CLASSIFICATION_MAPPING_NAMES.keys()
OTHER_INPUTS = {"pixel_values": "images", "input_features": "audio", "input_values": "audio"}


def kind_of(name: str, config: Any) -> Kind:
    """A model that cannot learn from text alone is refused."""
    family, own_code = config.model_type, getattr(config, "auto_map", {})
    if config.is_encoder_decoder or family in T5_FAMILY:
        if family in SEQ2SEQ or own_code:
            return "encoder_decoder"
    elif family in CAUSAL & MASKED or family == "bert-generation":
        return "decoder" if getattr(config, "is_decoder", False) else "encoder"
    elif family in CAUSAL | MULTIMODAL or "AutoModelForCausalLM" in own_code:
        if not _reads_ahead(config):
            return "decoder"
        if family in CLASSIFIERS | TOKEN_CLASSIFIERS:
            return "encoder"
        raise UserError(
            f"{name} ({family}) reads its input in both directions, so it cannot learn to predict the next token, and "
            "transformers has no classification head for it. Choose another model."
        )
    elif family in MASKED | CLASSIFIERS | TOKEN_CLASSIFIERS or own_code:
        return "encoder"
    needed = OTHER_INPUTS.get(_main_input(config)) or ("images or audio" if family in MULTIMODAL | SEQ2SEQ else "")
    reason = f"takes {needed} as its input" if needed else "has no head for text alone in transformers"
    raise UserError(f"{name} ({family}) {reason}, so it cannot be trained here. Choose a text model.")


def _reads_ahead(config: Any) -> bool:
    """Trained to predict the next token, such a model would simply look at it."""
    text = config.get_text_config()
    both_ways = getattr(text, "use_bidirectional_attention", None) in (True, "all")
    return both_ways or getattr(text, "is_causal", True) is False or config.model_type in ("xlnet", "cpmant")


def _main_input(config: Any) -> str:
    try:
        return str(getattr(MODEL_MAPPING[type(config)], "main_input_name", ""))
    except (KeyError, ValueError, ImportError):
        return ""


def is_recurrent(model: Any) -> bool:
    return any(re.search(RECURRENT, type(module).__name__) for module in model.modules())


def modality_of(config: Any) -> str:
    """`image` if AutoModelForImageTextToText loads it whole, `other` if it has towers all the same, or else empty."""
    if config.model_type in IMAGE_TEXT:
        return "image"
    if config.model_type in MULTIMODAL:
        return "other"
    loads_as_text = config.model_type in CAUSAL or "AutoModelForCausalLM" in getattr(config, "auto_map", {})
    return "other" if not loads_as_text and any(re.search(TOWER, name) for name in config.sub_configs) else ""
