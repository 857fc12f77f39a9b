"""Short summaries of runs, which the terminal and the notebook both show."""

import contextlib
import time
from dataclasses import dataclass
from decimal import Decimal
from pathlib import Path
from typing import Any

from ...errors import UserError
from ...spec import Spec, changed_keys
from ..launch.status import State, state_and_progress
from ..store.events import Event, number, scores
from ..store.folder import MODEL, SPEC, run_folders
from ..store.progress import Progress
from ..store.record import Record, created


@dataclass(frozen=True)
class Summary:
    """One line of a list of runs."""

    folder: Path
    state: State
    step: int
    total_steps: int | None
    created: float
    sweep: str
    settings: dict[str, Any] | None  # The keys that are not at their defaults. None for a run without a spec.
    metrics: dict[str, float]

    @property
    def started(self) -> str:
        return time.strftime("%Y-%m-%d %H:%M", time.localtime(self.created)) if 0 < self.created < 1e11 else ""

    @property
    def steps(self) -> str:
        return f"{self.step:,} of {self.total_steps:,}" if self.total_steps else f"{self.step:,}"

    @property
    def has_model(self) -> bool:
        return self.state.status in ("finished", "stopped") and (self.folder / MODEL).is_dir()


def summarize_all() -> list[Summary]:
    """Newest first."""
    return sorted(map(summarize, run_folders()), key=lambda summary: summary.created, reverse=True)


def summarize(folder: Path) -> Summary:
    record = Record.read(folder)
    state, progress = state_and_progress(folder, record)
    began, settings = created(folder, record), _settings(folder, record)
    return Summary(
        folder, state, progress.step, progress.total_steps, began, record.sweep, settings, _metrics(progress)
    )


def _settings(folder: Path, record: Record) -> dict[str, Any] | None:
    if record.settings:
        return record.settings | record.changes
    with contextlib.suppress(UserError, OSError, TypeError):
        if (folder / SPEC).is_file():
            return changed_keys(Spec.load(folder / SPEC)) | record.changes
    return None


def _metrics(progress: Progress) -> dict[str, float]:
    """The last training loss, and the scores of the model that the run saved or would save."""
    loss = number(progress.latest.get("loss"))
    evaluations = {"validation": progress.kept or (progress.validations or [{}])[-1], **progress.tests}
    found = {f"{split} {name}": value for split, event in evaluations.items() for name, value in scores(event).items()}
    return found if loss is None else {"loss": loss, **found}


def figure(value: object, digits: int = 4) -> str:
    known = number(value)
    if known is None:
        return "–"
    return f"{known:,.0f}" if abs(known) >= 10 ** (digits - 1) else f"{known:#.{digits}g}"


def number_text(value: float, with_exponent: bool = False) -> str:
    """A setting's exact value. Very small and very large ones are all written with an exponent, as in 3e-4."""
    if value and (with_exponent or not 0.01 <= abs(value) < 1e6):
        return f"{Decimal(repr(value)).normalize():e}".replace("e+", "e")
    return repr(value).removesuffix(".0")


def duration(seconds: float) -> str:
    minutes, seconds = divmod(round(seconds), 60)
    hours, minutes = divmod(minutes, 60)
    if hours:
        return f"{hours} h {minutes} min"
    return f"{minutes} min {seconds} s" if minutes else f"{seconds} s"


def memory_by_rank(step: Event) -> list[float]:
    """In GiB."""
    memory = step.get("memory")
    return [(number(size) or 0) / 2**30 for size in memory] if isinstance(memory, list) else []


def describe_step(step: Event) -> str:
    parts = [f"loss {figure(step.get('loss'))}"]
    if (share := number(step.get("reward_accuracy"))) is not None:
        parts.append(f"{share:.0%} of pairs ranked right, margin {figure(step.get('reward_margin'), 3)}")
    if number(step.get("tokens_per_second")) is not None:
        parts.append(f"{figure(step['tokens_per_second'], 3)} tokens/s")
    if number(step.get("tflops")) is not None:
        parts.append(f"{figure(step['tflops'], 3)} TFLOPS")
    if mfu := number(step.get("mfu")):
        parts.append(f"{mfu:.0%} MFU")
    if memory := memory_by_rank(step):
        parts.append(f"{figure(max(memory), 3)} GiB")
    return ", ".join(parts)


def describe_evaluation(evaluation: Event, is_before: bool = False) -> str:
    results = ", ".join(f"{name} {figure(value)}" for name, value in scores(evaluation).items())
    when = f"at step {evaluation['step']}" + " (before training)" * is_before
    return f"{evaluation.get('split')} {when}, {evaluation.get('rows')} rows: {results}"


def recent_peak(progress: Progress) -> float | None:
    """The peak memory of any rank over the recent steps, in GiB. Just after a resume, only one step is known."""
    steps = progress.recent_steps or [progress.latest]
    return max((size for step in steps for size in memory_by_rank(step)), default=None)
