"""The public Python interface to runs: `Run`, `launch` and `list_runs`."""

import os
import time
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

from ..errors import UserError
from . import display
from .analysis.diagnosis import diagnose
from .launch.control import stop_or_kill
from .launch.status import Status, read_state
from .store import mirror
from .store.folder import EVENTS, find, run_folders
from .store.record import Record, created

if TYPE_CHECKING:
    import pandas

    from ..spec import SpecLike


class Run:
    """A run, opened by its name, its folder or its `sync_path`. A notebook displays it as a live monitor."""

    def __init__(self, folder: str | os.PathLike[str]) -> None:
        self._folder = mirror.open_url(str(folder)) if mirror.is_url(folder) else find(folder)

    @property
    def folder(self) -> Path:
        """The run's folder. It holds train.py, events.jsonl, output.log and, after training, model/."""
        return self._folder

    @property
    def status(self) -> Status:
        """One of queued, running, stopping, finished, stopped, failed and unknown.

        The status is unknown if the run's processes cannot be seen from here and it has stopped writing events.
        """
        return read_state(self._folder).status

    @property
    def metrics(self) -> "pandas.DataFrame":
        """One row for each training step so far, including any custom metrics that the script logs."""
        from .analysis.metrics import step_table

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
        """Ask the run to save a checkpoint and the model after its current step, and wait until it has exited.

        A second call, or `force`, kills the run without saving.
        """
        stop_or_kill(self._folder, force)
        self.wait()

    def resume(self, **changes: Any) -> Self:
        """Resume from the newest checkpoint in the background, and return the run.

        `changes` may set devices, micro_batch_size, hang_timeout, nodes, slurm and slurm_options. A run that was opened
        by its `sync_path` continues in a new folder, which becomes its `folder`.
        """
        from .launch.resuming import resume

        self._folder = resume(self._folder, changes)
        return self

    def predict(self, data: Any) -> "pandas.DataFrame":
        """Predict for a file, a DataFrame, or a list of texts or pairs.

        The result has the input's columns and a `prediction` for each row.
        """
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

    def _repr_mimebundle_(self, **_: Any) -> display.MimeBundle:
        return display.mimebundle(self._folder, repr(self))


def launch(spec_or_script: "SpecLike", out: str | os.PathLike[str] | None = None) -> Run:
    """Start training in the background, or queue it until its GPUs are free, and return at once.

    Takes a `Spec`, a dict of its keys, or the path of a TOML spec or of a script. The run gets a new folder under
    `./runs` (or `$WORKBENCH_RUNS`) unless `out` names a new or empty one.
    """
    from .launch.launcher import start_spec_or_script  # Listing and watching runs should not pay for this import.

    return Run(start_spec_or_script(spec_or_script, out))


def list_runs() -> list[Run]:
    """The runs in `./runs` (or `$WORKBENCH_RUNS`), newest first."""
    folders = sorted(run_folders(), key=lambda folder: created(folder, Record.read(folder)), reverse=True)
    return [run for run in map(_unless_deleted, folders) if run]


def _unless_deleted(folder: Path) -> Run | None:
    try:
        return Run(folder)
    except UserError:
        return None
