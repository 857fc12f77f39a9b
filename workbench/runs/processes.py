"""Processes known by id and start time, so that a reused id is never taken for one of ours."""

import contextlib
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import psutil

from .folder import PROCESSES, RECORD, read_json


def identify(process: psutil.Process) -> dict[str, float]:
    if not psutil.LINUX:
        return {"pid": process.pid, "started": process.create_time()}
    # In ticks since the boot. psutil turns them into a date, which moves whenever the clock is set.
    try:
        fields = Path(f"/proc/{process.pid}/stat").read_bytes().rpartition(b")")[2].split()
    except OSError:
        raise psutil.NoSuchProcess(process.pid) from None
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
        supervisor = living(read_json(folder / RECORD).get("supervisor"))
        known = read_json(folder / PROCESSES)
        torchrun = living(known.get("torchrun"))
        ranks = known.get("ranks")
        found = [rank for rank in map(living, ranks if isinstance(ranks, list) else []) if rank]
        return cls(supervisor, torchrun, found)

    @property
    def alive(self) -> bool:
        return bool(self.supervisor or self.torchrun or self.ranks)


def terminate(processes: Iterable[psutil.Process]) -> None:
    for process in processes:
        with contextlib.suppress(psutil.NoSuchProcess):
            process.terminate()


def kill_trees(roots: Iterable[psutil.Process]) -> None:
    doomed = []
    for root in roots:
        with contextlib.suppress(psutil.NoSuchProcess):
            doomed += [root, *root.children(recursive=True)]
    for process in doomed:
        with contextlib.suppress(psutil.Error):
            process.kill()
