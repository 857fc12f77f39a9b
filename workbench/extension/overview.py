"""What the sidebar shows."""

import threading
import time
from pathlib import Path
from typing import Any

from ..hardware import detect
from ..runs.analysis.diagnosis import diagnose
from ..runs.analysis.summary import duration, figure
from ..runs.launch.status import State, is_current, state_and_progress
from ..runs.store.events import number
from ..runs.store.folder import EVENTS, RECORD
from ..runs.store.progress import Progress, opening_progress
from ..runs.store.record import Record, created
from ..ui.messages import as_plain_text, in_parts
from .finding import Finder
from .gpu_load import gpu_loads

ENDED_RUNS_SHOWN = 50

Row = dict[str, Any]


class Overview:
    def __init__(self, root: Path) -> None:
        self._root = root.resolve()
        self._finder = Finder(root)
        self._lock = threading.Lock()  # Each browser tab's request runs on its own thread.
        self._known: dict[Path, tuple[list[int], Row]] = {}

    def read(self, working_folders: list[Path]) -> dict[str, Any]:
        now = time.time()
        with self._lock:
            self._known = {folder: self._look_again(folder) for folder in self._finder.find(working_folders)}
            rows = sorted((row for _, row in self._known.values()), key=lambda row: row["changed"], reverse=True)
        ended = [row for row in rows if not row["active"]]
        return {
            "time": now,
            "runs": [row for row in rows if row["active"]] + ended[:ENDED_RUNS_SHOWN],
            "older": len(ended[ENDED_RUNS_SHOWN:]),
            "machine": str(detect()),
            "gpus": gpu_loads(),
        }

    def _look_again(self, folder: Path) -> tuple[list[int], Row]:
        """Reuse the row of an ended run unless its files have changed, because there may be thousands of runs."""
        stamps = [_modified(folder / name) for name in (RECORD, EVENTS)]
        old_stamps, row = self._known.get(folder, ([], {}))
        return stamps, row if stamps == old_stamps and not row["active"] else self._row(folder)

    def _row(self, folder: Path) -> Row:
        record = Record.read(folder)
        state, progress = state_and_progress(folder, record)
        launched = record.launched or created(folder, record)
        home = folder.parent.relative_to(self._root) if folder.parent.is_relative_to(self._root) else folder.parent
        return {
            "folder": str(folder),
            "name": folder.name,
            "home": str(home),
            "status": state.status,
            "active": state.active,
            "stoppable": state.within_reach,
            "launched": launched,
            # Sorting by this keeps a long run that has just ended from being left out with the older ones.
            "changed": launched if state.active else max(number(progress.end.get("time")) or 0, launched),
            "step": progress.step,
            "first_step": progress.first_step,
            "total": progress.total_steps,
            "loss": figure(progress.latest["loss"]) if number(progress.latest.get("loss")) is not None else "",
            "detail": _detail(folder, state, progress, record),
        } | _failure(folder, state)


def _failure(folder: Path, state: State) -> Row:
    if state.status != "failed":
        return {"advice": "", "fix": ""}
    found = diagnose(folder, state.error)
    advice = as_plain_text(in_parts(found.advice))
    return {"detail": found.cause or state.error, "advice": advice, "fix": found.fix.title if found.fix else ""}


def _detail(folder: Path, state: State, progress: Progress, record: Record) -> str:
    if state.status == "queued":
        return f"Waiting for {state.waiting_for}"
    if state.status == "stopping":
        return progress.phase or "Finishing the step, then saving"
    if state.status != "running":
        return ""
    if progress.phase or not is_current(progress.latest, record):
        return progress.phase or "Starting"
    left = _seconds_left(folder, progress, record)
    return f"About {duration(left)} left" if left else ""


def _seconds_left(folder: Path, progress: Progress, record: Record) -> float | None:
    """Estimated from the mean speed since the first step, because `peek_progress` reads only the last step.

    It does not read a resumed run's latest `start` event, so such a run gets no estimate.
    """
    if not is_current(progress.start, record):
        return None
    both_ends = opening_progress(folder / EVENTS)
    both_ends.add(progress.latest)
    return both_ends.seconds_left


def _modified(path: Path) -> int:
    try:
        return path.stat().st_mtime_ns
    except OSError:
        return 0
