"""Runs in the helper. It tells what parameter-efficient tuning leaves out of a mixture-of-experts model."""

from collections.abc import Iterator
from typing import Any

from ...script.job import Job
from ..problems import Problem


def stacked_experts(model: Any) -> list[Any]:
    layers = (layer for name, layer in model.named_modules() if "experts" in name or "Experts" in type(layer).__name__)
    return [weight for layer in layers for weight in layer.parameters(recurse=False) if weight.ndim == 3]


def frozen_experts(model: Any, job: Job) -> Iterator[Problem]:
    """transformers stacks a block's experts into one weight, which neither peft's targets nor bitsandbytes match."""
    if not job.adapter:
        return
    stacked = sum(weight.numel() for weight in stacked_experts(model))
    if stacked:
        message = (
            f"The experts, {stacked / model.num_parameters():.0%} of this model's weights, get no adapter and are "
            "never quantized, because they are not linear layers. To train them, set tuning to full."
        )
        yield Problem("warning", message)
