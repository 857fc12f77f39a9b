"""A run's true status, from its processes, its events and its log."""

import time
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from . import log, mirror, slurm
from .events import Event, number
from .folder import EVENTS, KILL_REQUEST, LOG, PROCESSES, QUEUED, STOP_REQUEST, read_bytes, read_json
from .processes import Crew, living
from .progress import Progress, glance
from .record import Record

Status = Literal["queued", "running", "stopping", "finished", "stopped", "failed", "unknown"]

# A run whose processes are out of sight counts as running until it has written no event for this many seconds.
SILENCE = 600


@dataclass(frozen=True)
class State:
    status: Status
    error: str = ""
    waiting_for: str = ""
    within_reach: bool = False  # Its processes are alive, and this machine can signal them.

    @property
    def active(self) -> bool:
        return self.status in ("queued", "running", "stopping")


def read_state(folder: Path) -> State:
    mirror.refresh(folder)
    return look(folder, Record.read(folder))[0]


def look(folder: Path, record: Record) -> tuple[State, Progress]:
    # The processes come first: once they are gone, the events are complete.
    job = slurm.job_of(folder, record) if record.slurm_job and not _is_long_over(folder, record) else None
    here = record.is_supervised_here(folder)
    watched = here and "ended" not in read_json(folder / PROCESSES)  # Else a script may since have been run by hand.
    alive = job.active if job else (here and living(record.supervisor)) or (watched and Crew.of(folder).alive)
    progress = glance(folder / EVENTS)
    if alive:
        return _active_state(folder, job), progress
    end = latest_end(progress, record)
    if job or watched:
        if Record.read(folder).launched != record.launched:  # It was resumed while we looked.
            return look(folder, Record.read(folder))
        return verdict(folder, record, end, exit_code=None, job=job), progress
    if end.get("status") in ("finished", "stopped", "failed"):
        return State(end["status"], str(end.get("error") or "")), progress
    return State("running" if seconds_silent(folder) < SILENCE else "unknown"), progress


def _is_long_over(folder: Path, record: Record) -> bool:
    """Then the cluster's controller need not be asked again."""
    said = latest_end(glance(folder / EVENTS), record).get("status")
    return said == "finished" and seconds_silent(folder) > SILENCE


def _active_state(folder: Path, job: slurm.Job | None) -> State:
    if (folder / STOP_REQUEST).exists():
        return State("stopping", within_reach=True)
    waiting_for = job.waiting_for if job else read_bytes(folder / QUEUED).decode(errors="replace")
    return State("queued" if waiting_for else "running", waiting_for=waiting_for, within_reach=True)


def seconds_silent(folder: Path) -> float:
    try:
        return time.time() - (folder / EVENTS).stat().st_mtime
    except OSError:
        return float("inf")


def latest_end(progress: Progress, record: Record) -> Event:
    """The `end` of the latest launch, if it has one."""
    return progress.end if is_current(progress.end, record) else {}


def is_current(event: Event, record: Record) -> bool:
    return bool(event) and (number(event.get("time")) or record.launched) >= record.launched


def verdict(folder: Path, record: Record, end: Event, exit_code: int | None, job: slurm.Job | None = None) -> State:
    """How a run ended, given the script's own `end` event, if any, and torchrun's exit code, if anyone saw it."""
    exit_code = 0 if job and job.state == "COMPLETED" else exit_code
    said, own_error = end.get("status"), str(end.get("error") or "")
    asked_to_stop = (folder / STOP_REQUEST).exists() or bool(job and job.state == "CANCELLED")
    if said == "failed" and own_error and not log.is_echo(own_error):
        return State("failed", own_error)
    if said == "stopped" or (said == "finished" and (not exit_code or asked_to_stop)):
        return State(said)
    if exit_code == 0 and said != "failed":
        return State("stopped" if asked_to_stop else "finished")
    if (folder / KILL_REQUEST).exists():
        return State("stopped")
    if error := log.first_exception(folder / LOG, record.log_offset):
        return State("failed", error)
    if asked_to_stop:
        return State("stopped")
    if job:
        fallback = f"Slurm's job {record.slurm_job} ended{f' as {job.state}' if job.state else ''}."
    elif exit_code is None:
        fallback = "Its processes vanished: they were killed, or the machine was restarted."
    elif exit_code < 0:
        fallback = f"torchrun was killed by signal {-exit_code}."
    else:
        fallback = f"It ended with exit code {exit_code}. Its output is in {LOG}."
    return State("failed", log.last_words(folder / LOG, record.log_offset) or own_error or fallback)
