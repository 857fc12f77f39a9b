"""Runs in the few words that the terminal and the notebook both show."""

import time
from dataclasses import dataclass
from pathlib import Path

from .events import Event, glance, number, scores
from .folder import EVENTS, MODEL
from .run import created
from .status import read_state


@dataclass(frozen=True)
class Summary:
    """One line of a list of runs."""

    name: str
    folder: str
    status: str
    step: int
    total_steps: int | None
    loss: str
    started: str
    has_model: bool


def summarize(folder: Path) -> Summary:
    state, progress = read_state(folder), glance(folder / EVENTS)
    began = created(folder)
    return Summary(
        name=folder.name,
        folder=str(folder),
        status=state.status,
        step=progress.step,
        total_steps=progress.total_steps,
        loss=figure(progress.latest.get("loss")),
        started=time.strftime("%Y-%m-%d %H:%M", time.localtime(began)) if 0 < began < 1e11 else "",
        has_model=state.status in ("finished", "stopped") and (folder / MODEL).is_dir(),
    )


def figure(value: object, digits: int = 4) -> str:
    known = number(value)
    if known is None:
        return "–"
    return f"{known:,.0f}" if abs(known) >= 10 ** (digits - 1) else f"{known:#.{digits}g}"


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
    if number(step.get("tokens_per_second")) is not None:
        parts.append(f"{figure(step['tokens_per_second'], 3)} tokens/s")
    if number(step.get("tflops")) is not None:
        parts.append(f"{figure(step['tflops'], 3)} TFLOPS")
    if mfu := number(step.get("mfu")):
        parts.append(f"{mfu:.0%} MFU")
    if memory := memory_by_rank(step):
        parts.append(f"{figure(max(memory), 3)} GiB")
    return ", ".join(parts)


def describe_evaluation(evaluation: Event) -> str:
    results = ", ".join(f"{name} {figure(value)}" for name, value in scores(evaluation).items())
    return f"{evaluation.get('split')} at step {evaluation['step']}, {evaluation.get('rows')} rows: {results}"
