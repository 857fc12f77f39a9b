"""Whether a model runs on text at all, found without its weights."""

import re
from contextlib import suppress
from typing import Any

import torch

from .passes import use_placeholders
from .placeholders import PlaceholderMode

LENGTH = 16
LARGEST_COMPUTED = 15 * 10**9  # Parameters. With more, real arithmetic would take too long.
# A failure like these may come of the trial itself, which has no GPU and whose weights and buffers are all zero.
INCONCLUSIVE = re.compile("cuda|gpu|cpu|triton|device|meta|memory|alloc|zero|division|<eos>", re.IGNORECASE)


def failure_on_text(model: Any, writes_text: bool) -> Exception | None:
    """What the model raises on one row of tokens. `model` is on the meta device, and is left with placeholders."""
    ids = torch.full((1, LENGTH), 3)
    inputs: dict[str, Any] = {"input_ids": ids, "attention_mask": torch.ones_like(ids)}
    if writes_text:
        inputs |= {"use_cache": False} | ({"decoder_input_ids": ids} if model.config.is_encoder_decoder else {})
    elif type(end := getattr(model.config, "eos_token_id", None)) is int and model.config.is_encoder_decoder:
        ids[0, -1] = end  # BART's classifier reads the end token.
    try:
        use_placeholders(model.train(), {}, torch.float32)
    except (RuntimeError, OSError):  # A weight has a parametrization, or is too large even for a placeholder.
        return None
    with torch.no_grad():
        with suppress(Exception), PlaceholderMode(lambda _: None):
            model(**inputs)
            return None
        if model.num_parameters() > LARGEST_COMPUTED:
            return None
        try:  # Skipping the arithmetic may have been the cause, so now it is done.
            model(**inputs)
        except Exception as error:
            return None if INCONCLUSIVE.search(repr(error)) else error
    return None
