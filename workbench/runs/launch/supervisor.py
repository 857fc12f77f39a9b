"""The small detached process that looks after one run.

It waits for devices, starts torchrun, forwards a stop request, kills any orphaned processes and records how the run
ended. It reads its `SupervisorConfig` as JSON from standard input.
"""

import contextlib
import ctypes
import json
import os
import signal
import subprocess
import sys
import time
from dataclasses import dataclass
from pathlib import Path

import psutil

from ..store import events, mirror
from ..store.folder import EVENTS, KILL_REQUEST, PROCESSES, QUEUED, STOP_REQUEST, write_json
from ..store.progress import peek_progress
from ..store.record import Record
from . import gpus
from .processes import identify, kill_trees, ranks_of, send
from .queue import Ticket
from .status import State, final_state, latest_end

PR_SET_CHILD_SUBREAPER = 36
SECONDS_TO_SYNC = 10


@dataclass(frozen=True)
class SupervisorConfig:
    folder: str
    working_folder: str
    command: list[str]
    world_size: int
    ticket: tuple[str, int] | None  # None for a run that waits for nothing.
    # Each GPU's name in CUDA_VISIBLE_DEVICES by UUID, if the run should see only the GPUs that the queue gives it.
    cuda_entries: dict[str, str]
    sync_path: str


def supervise(config: SupervisorConfig) -> None:
    folder, ticket = Path(config.folder), Ticket(*config.ticket) if config.ticket else None
    os.chdir(config.working_folder)
    if psutil.LINUX:
        # A process that a rank leaves behind becomes a child of the supervisor instead of init, so it can be found.
        ctypes.CDLL(None).prctl(PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
    for stop_signal in (signal.SIGTERM, signal.SIGINT, signal.SIGUSR1):
        signal.signal(stop_signal, lambda *_: (folder / STOP_REQUEST).touch())

    held = _wait_for_devices(folder, ticket) if ticket else []
    if held is None:
        state = State("stopped")
    else:
        if config.cuda_entries:
            os.environ["CUDA_VISIBLE_DEVICES"] = ",".join(config.cuda_entries[uuid] for uuid in held)
        exit_code = _run_until_exit(folder, config, ticket)
        record = Record.read(folder)
        state = final_state(folder, record, latest_end(peek_progress(folder / EVENTS), record), exit_code)
    if ticket:
        ticket.release()
    # The disk may be full or the folder gone. Readers then work out the final state themselves.
    with contextlib.suppress(OSError):
        _record_end(folder, state, config.sync_path)


def _wait_for_devices(folder: Path, ticket: Ticket) -> list[str] | None:
    """None if the run is stopped or deleted first."""
    while folder.exists() and not (folder / STOP_REQUEST).exists():
        if held := ticket.admit(gpus.least_used_first):
            (folder / QUEUED).unlink(missing_ok=True)
            return held
        time.sleep(0.5)
    return None


def _run_until_exit(folder: Path, config: SupervisorConfig, ticket: Ticket | None) -> int:
    child = subprocess.Popen(config.command, stdin=subprocess.DEVNULL)
    torchrun = psutil.Process(child.pid)
    ranks: list[psutil.Process] = []
    try:
        _record_processes(folder, ticket, torchrun, ranks)
        stop_passed_on = False
        while child.poll() is None:
            if len(ranks) < config.world_size and (found := ranks_of(torchrun)) and found != ranks:
                ranks = found
                _record_processes(folder, ticket, torchrun, ranks)
            stop = (folder / STOP_REQUEST).exists()
            if (folder / KILL_REQUEST).exists() or not folder.exists() or (stop and len(ranks) < config.world_size):
                kill_trees([torchrun])
            elif stop and not stop_passed_on:
                send(ranks, signal.SIGTERM)
                stop_passed_on = True
            time.sleep(0.2)
    finally:
        leftovers = [*ranks, *psutil.Process().children(recursive=True)]
        kill_trees(leftovers)
        psutil.wait_procs(leftovers, timeout=10)
    return child.returncode


def _record_processes(
    folder: Path, ticket: Ticket | None, torchrun: psutil.Process, ranks: list[psutil.Process]
) -> None:
    with contextlib.suppress(OSError, psutil.Error):  # A full disk is no reason to stop watching.
        launcher, *others = map(identify, [torchrun, *ranks])
        if ticket:
            ticket.extend_to([launcher, *others])
        write_json(folder / PROCESSES, {"torchrun": launcher, "ranks": others})


def _record_end(folder: Path, state: State, sync_path: str) -> None:
    progress, record = peek_progress(folder / EVENTS), Record.read(folder)
    end = latest_end(progress, record)
    is_news = (end.get("status"), end.get("error") or "") != (state.status, state.error)
    if is_news:
        error = {"error": state.error} if state.error else {}
        events.append(folder / EVENTS, "end", step=progress.step, status=state.status, **error)
    (folder / QUEUED).unlink(missing_ok=True)
    write_json(folder / PROCESSES, {"ended": time.time()})
    if sync_path and (is_news or state.error):
        signal.alarm(SECONDS_TO_SYNC)  # The run counts as active until this process exits, so the upload must not hang.
        mirror.send_last_events(folder, sync_path)


if __name__ == "__main__":
    if given := sys.stdin.read():  # A launch that failed halfway sends nothing.
        supervise(SupervisorConfig(**json.loads(given)))
