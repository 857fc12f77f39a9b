"""The small detached process that waits for devices, starts torchrun, passes on a stop, leaves no orphan and records
how the run ended. It reads its `Orders` as JSON from standard input.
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

from . import events, gpus, mirror
from .folder import EVENTS, KILL_REQUEST, PROCESSES, QUEUED, STOP_REQUEST, write_json
from .processes import identify, kill_trees, ranks_of, send
from .progress import glance
from .queue import Ticket
from .record import Record
from .status import State, latest_end, verdict

PR_SET_CHILD_SUBREAPER = 36
SECONDS_TO_SYNC = 10


@dataclass(frozen=True)
class Orders:
    folder: str
    working_folder: str
    command: list[str]
    world_size: int
    ticket: tuple[str, int] | None  # None for a run that waits for nothing.
    cuda_entries: dict[str, str]  # By UUID, if the run is to see only the GPUs that the queue gives it.
    sync_path: str


def supervise(orders: Orders) -> None:
    folder, ticket = Path(orders.folder), Ticket(*orders.ticket) if orders.ticket else None
    os.chdir(orders.working_folder)
    if psutil.LINUX:
        # Whatever a rank leaves behind becomes this process's child, in place of init's, and can still be found.
        ctypes.CDLL(None).prctl(PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
    for stop_signal in (signal.SIGTERM, signal.SIGINT, signal.SIGUSR1):
        signal.signal(stop_signal, lambda *_: (folder / STOP_REQUEST).touch())

    held = _wait_for_devices(folder, ticket) if ticket else []
    if held is None:
        state = State("stopped")
    else:
        if orders.cuda_entries:
            os.environ["CUDA_VISIBLE_DEVICES"] = ",".join(orders.cuda_entries[uuid] for uuid in held)
        exit_code = _see_through(folder, orders, ticket)
        record = Record.read(folder)
        state = verdict(folder, record, latest_end(glance(folder / EVENTS), record), exit_code)
    if ticket:
        ticket.give_back()
    with contextlib.suppress(OSError):  # The disk is full or the folder is gone. Readers reach a verdict of their own.
        _record_end(folder, state, orders.sync_path)


def _wait_for_devices(folder: Path, ticket: Ticket) -> list[str] | None:
    """None if the run is stopped or deleted first."""
    while folder.exists() and not (folder / STOP_REQUEST).exists():
        if held := ticket.admit(gpus.emptiest_first):
            (folder / QUEUED).unlink(missing_ok=True)
            return held
        time.sleep(0.5)
    return None


def _see_through(folder: Path, orders: Orders, ticket: Ticket | None) -> int:
    child = subprocess.Popen(orders.command, stdin=subprocess.DEVNULL)
    torchrun = psutil.Process(child.pid)
    ranks: list[psutil.Process] = []
    try:
        _record_processes(folder, ticket, torchrun, ranks)
        stop_passed_on = False
        while child.poll() is None:
            if len(ranks) < orders.world_size and (found := ranks_of(torchrun)) and found != ranks:
                ranks = found
                _record_processes(folder, ticket, torchrun, ranks)
            stop = (folder / STOP_REQUEST).exists()
            if (folder / KILL_REQUEST).exists() or not folder.exists() or (stop and len(ranks) < orders.world_size):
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
    progress, record = glance(folder / EVENTS), Record.read(folder)
    end = latest_end(progress, record)
    is_news = (end.get("status"), end.get("error") or "") != (state.status, state.error)
    if is_news:
        error = {"error": state.error} if state.error else {}
        events.append(folder / EVENTS, "end", step=progress.step, status=state.status, **error)
    (folder / QUEUED).unlink(missing_ok=True)
    write_json(folder / PROCESSES, {"ended": time.time()})
    if sync_path and (is_news or state.error):
        signal.alarm(SECONDS_TO_SYNC)  # The run reads as ended only once this process has.
        mirror.send_last_events(folder, sync_path)


if __name__ == "__main__":
    if given := sys.stdin.read():  # Nothing comes from a launch that failed half-way.
        supervise(Orders(**json.loads(given)))
