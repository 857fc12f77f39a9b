"""Why a run is as fast as it is, and the one change that would help most."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from statistics import median

from ..errors import UserError
from .events import Event, number
from .folder import LARGEST_RECORD, SCRIPT, open_to_read
from .progress import Progress
from .script_config import config_defaults
from .summary import recent_peak

PARTS = ("data", "forward", "backward", "communication", "optimizer")
STEPS_WEIGHED = 20
WORTH_TELLING = 0.1  # Of a step's time.


@dataclass(frozen=True)
class Choices:
    """What the run's script holds. The defaults stand for a script that does not tell, and lead to no advice."""

    precision: str = ""
    offload: str = "none"
    compiled: bool = True
    recomputes: bool = False

    @classmethod
    def of(cls, folder: Path) -> "Choices":
        with contextlib.suppress(OSError, UserError), open_to_read(folder / SCRIPT) as file:
            script = file.read(LARGEST_RECORD).decode(errors="replace")
            config = config_defaults(script)
            compiled = "torch.compile(" in script or config.get("strategy") == "zero3"
            recomputes = "gradient_checkpointing_enable(" in script
            return cls(str(config.get("precision", "")), str(config.get("offload", "none")), compiled, recomputes)
        return cls()


@dataclass(frozen=True)
class Pace:
    seconds: dict[str, float]  # Of a step on rank 0, by part.
    padding: float | None
    utilization: float | None
    mfu: float | None
    advice: str


def measure_pace(progress: Progress, choices: Choices) -> Pace | None:
    """From the medians of the latest steps, less a start's first, which compiles. None until there is one."""
    steps = list(islice(progress.recent_steps, 1, None))[-STEPS_WEIGHED:]
    seconds = {part: max(_median(steps, f"{part}_seconds") or 0.0, 0.0) for part in PARTS}
    if not (total := sum(seconds.values())):
        return None
    shares, padding = {part: spent / total for part, spent in seconds.items()}, _median(steps, "padding")
    utilization, mfu = _median(steps, "utilization"), _median(steps, "mfu")
    changes = [*_for_any_device(shares, padding or 0, choices), *_for_a_gpu(progress, shares, mfu, choices)]
    saving, advice = max(changes, default=(0.0, ""))
    return Pace(seconds, padding, utilization, mfu, advice if saving >= WORTH_TELLING else "")


def _median(steps: list[Event], key: str) -> float | None:
    values = [value for step in steps if (value := number(step.get(key))) is not None]
    return median(values) if values else None


def _for_any_device(shares: dict[str, float], padding: float, choices: Choices) -> Iterator[tuple[float, str]]:
    """Each change, with about the share of a step's time that it would save."""
    cure = "Lower max_length, or lower micro_batch_size so that a pass holds rows of more equal length."
    yield padding * (shares["forward"] + shares["backward"]) / 2, f"{padding:.0%} of the tokens are padding. {cure}"
    larger = "raise batch_size, which also changes the result"
    causes = {
        "data": ("Reading the rows", "Keep HF_DATASETS_CACHE on a fast local disk."),
        "communication": ("Exchanging gradients and waiting", f"Use fewer devices, or {larger}."),
        "optimizer": ("The update", f"Train an adapter, or {larger}."),
    }
    if choices.offload != "none":
        causes["optimizer"] = ("The offloaded update", f"Offload less if the plan then fits, or {larger}.")
    for part, (cause, cure) in causes.items():
        yield shares[part] / 2, f"{cause} takes {shares[part]:.0%} of a step. {cure}"


def _for_a_gpu(
    progress: Progress, shares: dict[str, float], mfu: float | None, choices: Choices
) -> Iterator[tuple[float, str]]:
    if not (capacity := number(progress.start.get("capacity"))):
        return
    used = (recent_peak(progress) or 0) * 2**30 / capacity
    arithmetic, room = shares["forward"] + shares["backward"], f"only {used:.0%} of the GPU's memory is in use"
    if choices.precision == "fp32":
        yield 0.7 * arithmetic, "fp32 leaves the tensor cores idle. Use bf16 if the GPU has it, or else fp16."
    if not choices.compiled:
        yield 0.3 * arithmetic, "The model is not compiled. Set compile to true, unless the run is short."
    if choices.recomputes and used < 0.5:
        yield shares["forward"], f"Each forward pass is run twice, and {room}. Turn activation_checkpointing off."
    if (number(progress.start.get("passes")) or 1) > 1 and used < 0.5 and mfu is not None and mfu < 0.25:
        yield (0.5 - 2 * mfu) * arithmetic, f"The passes are too small to fill the GPU: {room}. Raise micro_batch_size."
