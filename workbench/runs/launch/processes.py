"""Processes identified by PID and start time, so that a reused PID is never mistaken for one of a run's."""

import contextlib
import re
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import psutil

from ..store.folder import PROCESSES, read_json
from ..store.record import Record


def identify(process: psutil.Process) -> dict[str, float]:
    if not psutil.LINUX:
        return {"pid": process.pid, "started": process.create_time()}
    # The start time is in clock ticks since boot. psutil converts it to a date, which moves whenever the clock is set.
    if not (fields := _proc_file(process, "stat").rpartition(b")")[2].split()):
        raise psutil.NoSuchProcess(process.pid)
    return {"pid": process.pid, "started": int(fields[19])}


def find_alive(identity: Any) -> psutil.Process | None:
    try:
        process = psutil.Process(identity["pid"])
        return process if identify(process) == identity and process.status() != psutil.STATUS_ZOMBIE else None
    except (psutil.Error, TypeError, KeyError, ValueError, OverflowError):
        return None


@dataclass(frozen=True)
class RunProcesses:
    """Those of a run's processes that are still alive."""

    supervisor: psutil.Process | None
    torchrun: psutil.Process | None
    ranks: list[psutil.Process]

    @classmethod
    def of(cls, folder: Path) -> "RunProcesses":
        supervisor = find_alive(Record.read(folder).supervisor)
        known = read_json(folder / PROCESSES)
        torchrun = find_alive(known.get("torchrun"))
        ranks = known.get("ranks")
        found = [rank for rank in map(find_alive, ranks if isinstance(ranks, list) else []) if rank]
        # A supervisor that was killed early has listed no ranks.
        return cls(supervisor, torchrun, ranks_of(torchrun) or found if torchrun and not supervisor else found)

    @property
    def alive(self) -> bool:
        return bool(self.supervisor or self.torchrun or self.ranks)


def ranks_of(torchrun: psutil.Process) -> list[psutil.Process]:
    """Importing torch also starts short-lived child processes. Only the ranks have a LOCAL_RANK."""
    ranks = {}
    with contextlib.suppress(psutil.Error):
        for child in torchrun.children():
            with contextlib.suppress(psutil.Error, KeyError):
                ranks[int(child.environ()["LOCAL_RANK"])] = child
    return [ranks[rank] for rank in sorted(ranks)]


def send(processes: Iterable[psutil.Process], number: int) -> None:
    for process in processes:
        with contextlib.suppress(psutil.NoSuchProcess):
            process.send_signal(number)


def handles(process: psutil.Process, number: int) -> bool:
    """Whether the process has a handler, without which the signal kills it. Only Linux can tell; elsewhere, True."""
    if not psutil.LINUX:
        return True
    caught = re.search(rb"SigCgt:\s*(\w+)", _proc_file(process, "status"))
    return bool(caught and int(caught[1], 16) >> (number - 1) & 1)


def _proc_file(process: psutil.Process, name: str) -> bytes:
    try:
        return Path(f"/proc/{process.pid}/{name}").read_bytes()
    except OSError:
        return b""


def kill_trees(roots: Iterable[psutil.Process]) -> None:
    targets = []
    for root in roots:
        with contextlib.suppress(psutil.NoSuchProcess):
            targets += [root, *root.children(recursive=True)]
    for process in targets:
        with contextlib.suppress(psutil.Error):
            process.kill()
