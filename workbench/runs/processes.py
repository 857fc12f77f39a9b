"""Processes known by id and start time, so that a reused id is never taken for one of ours."""

import contextlib
import re
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import psutil

from .folder import PROCESSES, read_json
from .record import Record


def identify(process: psutil.Process) -> dict[str, float]:
    if not psutil.LINUX:
        return {"pid": process.pid, "started": process.create_time()}
    # In ticks since the boot. psutil turns them into a date, which moves whenever the clock is set.
    if not (fields := _proc_file(process, "stat").rpartition(b")")[2].split()):
        raise psutil.NoSuchProcess(process.pid)
    return {"pid": process.pid, "started": int(fields[19])}


def living(identity: Any) -> psutil.Process | None:
    try:
        process = psutil.Process(identity["pid"])
        return process if identify(process) == identity and process.status() != psutil.STATUS_ZOMBIE else None
    except (psutil.Error, TypeError, KeyError, ValueError, OverflowError):
        return None


@dataclass(frozen=True)
class Crew:
    """Those of a run's processes that are still alive."""

    supervisor: psutil.Process | None
    torchrun: psutil.Process | None
    ranks: list[psutil.Process]

    @classmethod
    def of(cls, folder: Path) -> "Crew":
        supervisor = living(Record.read(folder).supervisor)
        known = read_json(folder / PROCESSES)
        torchrun = living(known.get("torchrun"))
        ranks = known.get("ranks")
        found = [rank for rank in map(living, ranks if isinstance(ranks, list) else []) if rank]
        # A supervisor that was killed early has listed no ranks.
        return cls(supervisor, torchrun, ranks_of(torchrun) or found if torchrun and not supervisor else found)

    @property
    def alive(self) -> bool:
        return bool(self.supervisor or self.torchrun or self.ranks)


def ranks_of(torchrun: psutil.Process) -> list[psutil.Process]:
    """Importing torch also starts short-lived helpers; only the ranks are given a LOCAL_RANK."""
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
    """A signal that a process does not handle kills it. Only Linux tells; elsewhere the answer is yes."""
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
    doomed = []
    for root in roots:
        with contextlib.suppress(psutil.NoSuchProcess):
            doomed += [root, *root.children(recursive=True)]
    for process in doomed:
        with contextlib.suppress(psutil.Error):
            process.kill()
