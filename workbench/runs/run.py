"""The handle on a run that Python users hold."""

import os
import time
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

from ..errors import UserError
from . import mirror
from .control import stop_harder
from .diagnosis import diagnose
from .events import EventReader, number
from .folder import EVENTS, find, run_folders
from .record import Record
from .status import Status, read_state

if TYPE_CHECKING:
    import pandas


class Run:
    """A run, by its name, its folder or its `sync_path`. In a notebook it shows as its live monitor."""

    def __init__(self, folder: str | os.PathLike[str]) -> None:
        self._folder = mirror.open_url(str(folder)) if mirror.is_url(folder) else find(folder)

    @property
    def folder(self) -> Path:
        """Holds train.py, events.jsonl, output.log and, once trained, model/."""
        return self._folder

    @property
    def status(self) -> Status:
        """queued, running, stopping, finished, stopped or failed; unknown for one out of sight that has gone silent."""
        return read_state(self._folder).status

    @property
    def metrics(self) -> "pandas.DataFrame":
        """One row for each step so far."""
        from .metrics import step_table

        mirror.refresh(self._folder)
        return step_table(self._folder / EVENTS)

    def wait(self, timeout: float | None = None) -> Self:
        """Block until the run has ended, however it ends. After `timeout` seconds, raise TimeoutError."""
        began = time.monotonic()
        while read_state(self._folder).active:
            if timeout is not None and time.monotonic() - began > timeout:
                raise TimeoutError(f"{self._folder.name} is still running after {timeout:g} s.")
            time.sleep(0.2)
        return self

    def stop(self, force: bool = False) -> None:
        """Save a checkpoint and the model at the step's end, and wait for that. A second stop, or `force`, kills."""
        stop_harder(self._folder, force)
        self.wait()

    def resume(self, **changes: Any) -> Self:
        """Go on from the newest checkpoint, in the background, and return the run.

        `changes` may set devices, micro_batch_size, hang_timeout, nodes, slurm and slurm_options. A run that was opened
        by its `sync_path` goes on in a new folder, which becomes its `folder`.
        """
        from .resuming import resume

        self._folder = resume(self._folder, changes)
        return self

    def predict(self, data: Any) -> "pandas.DataFrame":
        """The input's columns and a `prediction` for each row of a file, a DataFrame, or a list of texts or pairs."""
        from .predict import predict

        return predict(self._folder, data)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Run) and other._folder == self._folder

    def __hash__(self) -> int:
        return hash(self._folder)

    def __repr__(self) -> str:
        state = read_state(self._folder)
        why = f". {diagnose(self._folder, state.error)}" if state.status == "failed" else ""
        return f"<Run {self._folder.name}: {state.status}{why}>"

    def _repr_mimebundle_(self, **_: Any) -> Any:
        # By name, because the widgets build on this package, and only a notebook has any use for them.
        return import_module("workbench.ui.monitor").mimebundle(self)


def list_runs() -> list[Run]:
    """The runs in `./runs` (or `$WORKBENCH_RUNS`), newest first."""
    folders = sorted(run_folders(), key=lambda folder: created(folder, Record.read(folder)), reverse=True)
    return [run for run in map(_unless_deleted, folders) if run]


def _unless_deleted(folder: Path) -> Run | None:
    try:
        return Run(folder)
    except UserError:
        return None


def created(folder: Path, record: Record) -> float:
    first_event = {} if record.created else next(EventReader(folder / EVENTS).read(), {})
    return record.created or number(first_event.get("time")) or 0.0
