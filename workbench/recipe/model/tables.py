"""Fixed tables, such as M2M100's sinusoidal positions."""

import re

import torch

from ..kinds import Model


def narrow_tables(model: Model, dtype: torch.dtype) -> None:
    """They join the activations, and must be of their type. Rotary angles and the logits' bias stay in fp32."""
    for name, buffer in model.named_buffers():
        if buffer.is_floating_point() and buffer.ndim > 1 and not re.search("rotary|logits_bias", name):
            buffer.data = buffer.data.to(dtype)
