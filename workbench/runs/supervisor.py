"""The small detached process that starts torchrun, passes on a stop, leaves no orphan and records how the run ended.

python -m workbench.runs.supervisor FOLDER WORKING_FOLDER WORLD_SIZE COMMAND...
"""

import contextlib
import ctypes
import signal
import subprocess
import sys
import time
from pathlib import Path

import psutil

from . import events
from .folder import EVENTS, KILL_REQUEST, PROCESSES, STOP_REQUEST, write_json
from .processes import identify, kill_trees, terminate
from .status import verdict

PR_SET_CHILD_SUBREAPER = 36


def supervise(folder: Path, working_folder: str, world_size: int, command: list[str]) -> None:
    if psutil.LINUX:
        # Whatever a rank leaves behind becomes this process's child, in place of init's, and can still be found.
        ctypes.CDLL(None).prctl(PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
    for stop_signal in (signal.SIGTERM, signal.SIGINT):
        signal.signal(stop_signal, lambda *_: (folder / STOP_REQUEST).touch())

    child = subprocess.Popen(command, cwd=working_folder)
    torchrun = psutil.Process(child.pid)
    ranks: list[psutil.Process] = []
    try:
        _record_processes(folder, torchrun, ranks)
        stop_passed_on = False
        while child.poll() is None:
            if len(ranks) < world_size and (found := _ranks_of(torchrun)) != ranks:
                ranks = found
                _record_processes(folder, torchrun, ranks)
            stop = (folder / STOP_REQUEST).exists()
            if (folder / KILL_REQUEST).exists() or not folder.exists() or (stop and not ranks):
                kill_trees([torchrun])
            elif stop and not stop_passed_on:
                terminate(ranks)  # Not torchrun, which would give them only 30 s to save the model.
                stop_passed_on = True
            time.sleep(0.2)
    finally:
        leftovers = [*ranks, *psutil.Process().children(recursive=True)]
        kill_trees(leftovers)
        psutil.wait_procs(leftovers, timeout=10)
    _record_end(folder, child.returncode)


def _ranks_of(torchrun: psutil.Process) -> list[psutil.Process]:
    """Importing torch also starts short-lived helpers; only the ranks are given a LOCAL_RANK."""
    ranks = {}
    with contextlib.suppress(psutil.Error):
        for child in torchrun.children():
            with contextlib.suppress(psutil.Error, KeyError):
                ranks[int(child.environ()["LOCAL_RANK"])] = child
    return [ranks[rank] for rank in sorted(ranks)]


def _record_processes(folder: Path, torchrun: psutil.Process, ranks: list[psutil.Process]) -> None:
    with contextlib.suppress(OSError, psutil.Error):  # A full disk is no reason to stop watching.
        write_json(folder / PROCESSES, {"torchrun": identify(torchrun), "ranks": [identify(rank) for rank in ranks]})


def _record_end(folder: Path, exit_code: int) -> None:
    progress = events.glance(folder / EVENTS)
    state = verdict(folder, progress.end, exit_code)
    if (progress.end.get("status"), progress.end.get("error") or "") != (state.status, state.error):
        error = {"error": state.error} if state.error else {}
        events.append(folder / EVENTS, "end", step=progress.step, status=state.status, **error)


if __name__ == "__main__":
    supervise(Path(sys.argv[1]), sys.argv[2], int(sys.argv[3]), sys.argv[4:])
