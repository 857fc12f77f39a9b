"""Finding the runs of a server's kernels, each of which has a working folder of its own."""

import contextlib
import os
import time
from collections.abc import Iterator
from pathlib import Path

import psutil

from ..runs.launch.local import TORCHRUN
from ..runs.store.folder import is_run

SECONDS_BETWEEN_PROCESS_SCANS = 3


class Finder:
    """Remembers what it has found, so that a run stays listed once its kernel is gone."""

    def __init__(self, root: Path) -> None:
        self._root = root.resolve()
        self._runs_folders: set[Path] = set()
        self._found_by_process: set[Path] = set()
        self._next_scan = 0.0

    def find(self, working_folders: list[Path]) -> set[Path]:
        # If $WORKBENCH_RUNS is absolute, joining it to any working folder gives that same folder.
        home = Path(os.environ.get("WORKBENCH_RUNS") or "runs").expanduser()
        candidates = {folder / home for folder in (self._root, *working_folders)}
        self._runs_folders |= set(filter(os.path.isdir, candidates))
        if time.monotonic() >= self._next_scan:
            self._found_by_process |= set(_training_from(self._root))
            self._next_scan = time.monotonic() + SECONDS_BETWEEN_PROCESS_SCANS
        folders = [*self._found_by_process, *(folder for home in self._runs_folders for folder in home.glob("*"))]
        return {folder.resolve() for folder in folders if is_run(folder)}


def _training_from(root: Path) -> Iterator[Path]:
    """A run launched with `out`, or by a kernel that has changed directory, can be found only by its process."""
    for process in psutil.process_iter():
        with contextlib.suppress(psutil.Error, ValueError, IndexError):
            command = process.cmdline()
            # The path between these two names differs among releases, and an earlier one's run may still be going.
            is_ours = any(Path(word).name == TORCHRUN.name and "workbench" in Path(word).parts for word in command[:3])
            if is_ours and (working_folder := Path(process.cwd())).is_relative_to(root):
                yield working_folder / command[command.index("--out") + 1]
