"""The keys of a model's config. A config takes any key in silence, so a mistyped one would train the wrong model."""

import inspect
from typing import Any

from transformers import AutoConfig


def known_config_keys(settings: dict[str, Any]) -> set[str]:
    config = AutoConfig.for_model(**settings)
    unlisted = {"tie_word_embeddings", "attn_implementation", "rope_theta", "decoder_start_token_id"}
    return {*config.to_dict(), *config.attribute_map, *inspect.signature(type(config)).parameters, *unlisted}
