"""The handle on a run that Python users hold."""

import os
import time
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

from .events import EventReader, number
from .folder import EVENTS, RECORD, find, read_json, run_folders, runs_root
from .status import Status, read_state
from .stopping import stop_harder

if TYPE_CHECKING:
    import pandas

STEP_COLUMNS = ["step", "loss", "grad_norm", "learning_rate", "tokens_per_second", "tflops", "mfu", "memory", "time"]


class Run:
    """A run, by its folder or its name. In a notebook it shows as its live monitor."""

    def __init__(self, folder: str | os.PathLike[str]) -> None:
        self._folder = find(folder)

    @property
    def folder(self) -> Path:
        """Holds train.py, events.jsonl, output.log and, once trained, model/."""
        return self._folder

    @property
    def status(self) -> Status:
        """running, stopping, finished, stopped or failed; unknown for a run started by hand that has gone silent."""
        return read_state(self._folder).status

    @property
    def metrics(self) -> "pandas.DataFrame":
        """One row for each step so far."""
        import pandas

        steps = [event for event in EventReader(self._folder / EVENTS).read() if event["event"] == "step"]
        columns = dict.fromkeys([*STEP_COLUMNS, *(key for step in steps for key in step if key != "event")])
        return pandas.DataFrame(steps, columns=list(columns))

    def wait(self, timeout: float | None = None) -> Self:
        """Block until the run has ended, however it ends. After `timeout` seconds, raise TimeoutError."""
        began = time.monotonic()
        while read_state(self._folder).active:
            if timeout is not None and time.monotonic() - began > timeout:
                raise TimeoutError(f"{self._folder.name} is still running after {timeout:g} s.")
            time.sleep(0.2)
        return self

    def stop(self, force: bool = False) -> None:
        """End the step, save the model, and return once the run has stopped. A second stop, or `force`, kills it."""
        stop_harder(self._folder, force)
        self.wait()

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
        return f"<Run {self._folder.name}: {state.status}{'. ' * bool(state.error)}{state.error}>"

    def _repr_mimebundle_(self, **_: Any) -> Any:
        # By name, because the widgets build on this package, and only a notebook has any use for them.
        return import_module("workbench.ui.monitor").mimebundle(self)


def list_runs() -> list[Run]:
    """The runs in `./runs` (or `$WORKBENCH_RUNS`), newest first."""
    return [Run(folder) for folder in sorted(run_folders(runs_root()), key=created, reverse=True)]


def created(folder: Path) -> float:
    recorded = number(read_json(folder / RECORD).get("created"))
    first_event = {} if recorded else next(EventReader(folder / EVENTS).read(), {})
    return recorded or number(first_event.get("time")) or 0.0
