"""The keys of a model's config. A config takes any key in silence, so a mistyped one would train the wrong model."""

import copy
import inspect
from typing import Any

from transformers import AutoConfig


def known_config_keys(settings: dict[str, Any]) -> set[str]:
    return keys_of(AutoConfig.for_model(**copy.deepcopy(settings)))


def keys_of(config: Any) -> set[str]:
    unlisted = {"tie_word_embeddings", "attn_implementation", "rope_theta", "decoder_start_token_id"}
    return {*config.to_dict(), *config.attribute_map, *inspect.signature(type(config)).parameters, *unlisted}
