"""Runs in the helper. It tells what an adapter leaves out of a mixture-of-experts model."""

from collections.abc import Iterator
from typing import Any

from ...recipe.runtime.stacked_experts import expert_shapes
from ...script.job import Job
from ..problems import Problem


def has_experts(model: Any) -> bool:
    return any(map(expert_shapes, model.modules()))


def experts_left_out(model: Any, job: Job) -> Iterator[Problem]:
    if not job.adapter:
        return
    layers = [layer for name, layer in model.named_modules() if "experts" in name or "Experts" in type(layer).__name__]
    known = [weight for layer in layers if expert_shapes(layer) for weight in _stacks(layer)]
    unknown = [weight for layer in layers if not expert_shapes(layer) for weight in _stacks(layer)]

    def share(weights: list[Any]) -> str:
        return f"{sum(weight.numel() for weight in weights) / model.num_parameters():.0%} of this model's weights"

    if unknown:
        message = f"Experts that make up {share(unknown)} get no adapter and are never quantized, because their layout"
        yield Problem("warning", f"{message} is this architecture's own. To train them, set tuning to full.")
    if not known:
        return
    experts = f"The experts, {share(known)},"
    if job.adapter == "ia3":
        yield Problem("warning", f"{experts} get no adapter, because IA3 has none for them. Set tuning to lora.")
    elif job.spec.lora_variant == "dora":
        message = f"{experts} get no adapter, because peft has no DoRA for them. Set lora_variant to plain or rslora."
        yield Problem("warning", message, {"lora_variant": "plain"})
    elif not model.peft_config["default"].target_parameters:
        names = dict.fromkeys(f"experts.{name}" for layer in layers for name in expert_shapes(layer))
        yield Problem("note", f"{experts} get no adapter. To give them one, add {' and '.join(names)} to lora_targets.")


def _stacks(layer: Any) -> list[Any]:
    return [weight for weight in layer.parameters(recurse=False) if weight.ndim == 3]
