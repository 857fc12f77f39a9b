"""A run's true status, from its processes, its events and its log."""

import socket
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from . import log
from .events import Event, glance
from .folder import EVENTS, KILL_REQUEST, LOG, RECORD, STOP_REQUEST, read_json
from .processes import Crew

Status = Literal["running", "stopping", "finished", "stopped", "failed", "unknown"]

# A run whose processes are out of sight counts as running until it has written no event for this many seconds.
SILENCE = 600


@dataclass(frozen=True)
class State:
    status: Status
    error: str = ""

    @property
    def active(self) -> bool:
        return self.status in ("running", "stopping")


def is_supervised_here(folder: Path) -> bool:
    record = read_json(folder / RECORD)
    return "supervisor" in record and record.get("host") == socket.gethostname()


def read_state(folder: Path) -> State:
    here = is_supervised_here(folder)
    # The processes come first: once they are gone, the events are complete.
    if here and Crew.of(folder).alive:
        return State("stopping" if (folder / STOP_REQUEST).exists() else "running")
    end = glance(folder / EVENTS).end
    if end.get("status") in ("finished", "stopped", "failed"):
        return State(end["status"], str(end.get("error") or ""))
    if here:
        return verdict(folder, end, exit_code=None)
    try:
        silent_for = time.time() - (folder / EVENTS).stat().st_mtime
    except OSError:
        return State("unknown")
    return State("running" if silent_for < SILENCE else "unknown")


def verdict(folder: Path, end: Event, exit_code: int | None) -> State:
    """How a run ended, given the script's own `end` event, if any, and torchrun's exit code, if anyone saw it."""
    said, own_error = end.get("status"), str(end.get("error") or "")
    asked_to_stop = (folder / STOP_REQUEST).exists()
    if said == "failed" and own_error and not log.is_echo(own_error):
        return State("failed", own_error)
    if said in ("finished", "stopped") and (exit_code == 0 or asked_to_stop):
        return State(said)
    if exit_code == 0 and said != "failed":
        return State("stopped" if asked_to_stop else "finished")
    if (folder / KILL_REQUEST).exists():
        return State("stopped")
    if error := log.first_exception(folder / LOG):
        return State("failed", error)
    if asked_to_stop:
        return State("stopped")
    if exit_code is None:
        fallback = "Its processes vanished: they were killed, or the machine was restarted."
    elif exit_code < 0:
        fallback = f"torchrun was killed by signal {-exit_code}."
    else:
        fallback = f"It ended with exit code {exit_code}. Its output is in {LOG}."
    return State("failed", log.last_words(folder / LOG) or own_error or fallback)
