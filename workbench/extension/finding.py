"""Finding the runs of a server's kernels, each of which has a working folder of its own."""

import contextlib
import os
import time
from collections.abc import Iterator
from pathlib import Path

import psutil

from ..runs.folder import is_run
from ..runs.local import TORCHRUN

SECONDS_BETWEEN_PROCESS_SCANS = 3


class Finder:
    """Remembers what it has found, so that a run stays listed once its kernel is gone."""

    def __init__(self, root: Path) -> None:
        self._root = root.resolve()
        self._homes: set[Path] = set()
        self._strays: set[Path] = set()
        self._next_scan = 0.0

    def find(self, working_folders: list[Path]) -> set[Path]:
        # Joined to an absolute $WORKBENCH_RUNS, every working folder gives that one.
        home = Path(os.environ.get("WORKBENCH_RUNS") or "runs").expanduser()
        candidates = {folder / home for folder in (self._root, *working_folders)}
        self._homes |= set(filter(os.path.isdir, candidates))
        if time.monotonic() >= self._next_scan:
            self._strays |= set(_training_from(self._root))
            self._next_scan = time.monotonic() + SECONDS_BETWEEN_PROCESS_SCANS
        folders = [*self._strays, *(folder for home in self._homes for folder in home.glob("*"))]
        return {folder.resolve() for folder in folders if is_run(folder)}


def _training_from(root: Path) -> Iterator[Path]:
    """Nothing but its process tells of a run with `out`, or of one from a kernel that has changed its folder."""
    for process in psutil.process_iter():
        with contextlib.suppress(psutil.Error, ValueError, IndexError):
            command = process.cmdline()
            is_ours = any(Path(word).parts[-3:] == TORCHRUN.parts[-3:] for word in command[:3])
            if is_ours and (working_folder := Path(process.cwd())).is_relative_to(root):
                yield working_folder / command[command.index("--out") + 1]
