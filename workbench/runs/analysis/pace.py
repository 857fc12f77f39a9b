"""Where a training step's time goes, and the one change that would speed it up most."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice
from statistics import median
from typing import Any

from ...strategies import STRATEGIES
from ..store.event_keys import TIMED_PARTS
from ..store.events import Event, number
from ..store.progress import Progress
from .summary import recent_peak

RECENT_STEPS = 20
SMALLEST_SAVING = 0.1  # A change that would save less than this share of a step's time is not suggested.

Suggestion = tuple[float, str]  # Roughly the share of a step's time that a change would save, and its description.


@dataclass(frozen=True)
class SpeedSettings:
    """The settings that the advice depends on. The defaults stand for unknown values, and lead to no advice."""

    precision: str = ""
    offload: str = "none"
    could_compile: bool = False
    checkpoints_activations: bool = False

    @classmethod
    def of(cls, start: Event, config: dict[str, Any]) -> "SpeedSettings":
        """From the `start` event. An older script's event lacks these keys, and its Config has all but `compiled`."""
        checkpointed_share = start.get("activation_checkpointing", config.get("recomputed_share"))
        strategy = STRATEGIES.get(str(config.get("strategy")))
        return cls(
            precision=str(start.get("precision") or config.get("precision", "")),
            offload=str(start.get("offload") or config.get("offload", "none")),
            # Under ZeRO-3 the layers are never compiled, so turning the setting on would gain little.
            could_compile=start.get("compiled") is False and not (strategy and strategy.gathers_inside_blocks),
            checkpoints_activations=bool(number(checkpointed_share)),
        )


@dataclass(frozen=True)
class Pace:
    seconds: dict[str, float]  # The time that rank 0 spends in each part of a step.
    padding: float | None
    utilization: float | None
    mfu: float | None
    advice: str


def measure_pace(progress: Progress, config: dict[str, Any]) -> Pace | None:
    """The medians of the latest steps, or None until there is a step to measure. `config` is the script's Config.

    The first step after a start or resume is left out, because it includes compilation.
    """
    steps = list(islice(progress.recent_steps, 1, None))[-RECENT_STEPS:]
    seconds = {part: max(_median(steps, f"{part}_seconds") or 0.0, 0.0) for part in TIMED_PARTS}
    if not (total := sum(seconds.values())):
        return None
    shares, padding = {part: spent / total for part, spent in seconds.items()}, _median(steps, "padding")
    utilization, mfu = _median(steps, "utilization"), _median(steps, "mfu")
    settings = SpeedSettings.of(progress.start, config)
    suggestions = [*_for_any_device(shares, padding or 0, settings), *_for_a_gpu(progress, shares, mfu, settings)]
    saving, advice = max(suggestions, default=(0.0, ""))
    return Pace(seconds, padding, utilization, mfu, advice if saving >= SMALLEST_SAVING else "")


def _median(steps: list[Event], key: str) -> float | None:
    values = [value for step in steps if (value := number(step.get(key))) is not None]
    return median(values) if values else None


def _for_any_device(shares: dict[str, float], padding: float, settings: SpeedSettings) -> Iterator[Suggestion]:
    fix = "Lower max_length, or lower micro_batch_size so that the rows of a micro-batch are closer in length."
    yield padding * (shares["forward"] + shares["backward"]) / 2, f"{padding:.0%} of the tokens are padding. {fix}"
    larger = "raise the global batch size (batch_size), which also changes the result"
    causes = {
        "data": ("Loading the data", "Keep HF_DATASETS_CACHE on a fast local disk."),
        "communication": ("Exchanging gradients and waiting for other ranks", f"Use fewer devices, or {larger}."),
        "optimizer": ("The optimizer update", f"Train an adapter such as LoRA, or {larger}."),
    }
    if settings.offload != "none":
        causes["optimizer"] = ("The offloaded optimizer update", f"Offload less if the job still fits, or {larger}.")
    for part, (cause, fix) in causes.items():
        yield shares[part] / 2, f"{cause} takes {shares[part]:.0%} of a step. {fix}"


def _for_a_gpu(
    progress: Progress, shares: dict[str, float], mfu: float | None, settings: SpeedSettings
) -> Iterator[Suggestion]:
    if not (capacity := number(progress.start.get("capacity"))):
        return
    used = (recent_peak(progress) or 0) * 2**30 / capacity
    compute, spare_memory = shares["forward"] + shares["backward"], f"only {used:.0%} of the GPU's memory is in use"
    accumulation_steps = number(progress.start.get("passes")) or 1
    if settings.precision == "fp32":
        fix = "Use mixed precision: bf16 if the GPU supports it, or else fp16."
        yield 0.7 * compute, f"fp32 leaves the tensor cores idle. {fix}"
    if settings.could_compile:
        yield 0.3 * compute, "The model is not compiled. Set compile to true, unless the run is short."
    if settings.checkpoints_activations and used < 0.5:
        cause = "Activation checkpointing repeats the forward pass"
        yield shares["forward"], f"{cause}, although {spare_memory}. Turn activation_checkpointing off."
    if accumulation_steps > 1 and used < 0.5 and mfu is not None and mfu < 0.25:
        cause = "The micro-batches are too small to keep the GPU busy"
        yield (0.5 - 2 * mfu) * compute, f"{cause}, and {spare_memory}. Raise micro_batch_size."
