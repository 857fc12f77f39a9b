"""Starting a run on this machine, under a supervisor that outlives its caller."""

import contextlib
import json
import os
import subprocess
import sys
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path

import psutil

from .. import hardware
from ..errors import UserError
from . import gpus
from .folder import LOG, QUEUED, SCRIPT
from .job import Job
from .processes import identify
from .queue import Ticket, queue_folder
from .record import Record
from .supervisor import Orders

TORCHRUN = Path(__file__).absolute().with_name("torchrun.py")

# Jupyter ends a kernel together with its process group and all its descendants. The supervisor is started by a
# go-between that exits at once, so it is in neither.
GO_BETWEEN = """
import subprocess, sys
print(subprocess.Popen(sys.argv[1:], stdout=sys.stderr, start_new_session=True, close_fds=False).pid)
"""


@dataclass(frozen=True)
class Need:
    count: int
    candidates: list[str]
    in_words: str
    cuda_entries: dict[str, str] = field(default_factory=dict)


def need_of(job: Job, in_sweep: bool) -> Need | None:
    if not (cards := gpus.visible()):
        # Cores can be shared, so a launch by itself never waits. But each run takes them all, so sweeps take turns.
        return Need(1, [f"cpu-{os.getuid()}"], "the runs ahead of it") if in_sweep else None
    indices = sorted(set(job.devices)) if isinstance(job.devices, list) else list(range(job.devices))
    if not all(0 <= index < len(cards) for index in indices):
        raise UserError(f"devices is {job.devices}, but this machine has {len(cards)}, numbered from 0. Use fewer.")
    plural = "s" * (len(indices) > 1)
    if isinstance(job.devices, list):
        return Need(len(indices), [cards[i].uuid for i in indices], f"GPU{plural} {', '.join(map(str, indices))}")
    # The job was planned for the first cards, so only their like will do.
    alike = {card.uuid: card.entry for card in cards if card.model in {cards[i].model for i in indices}}
    return Need(job.devices, list(alike), f"{job.devices} free GPU{plural}", alike)


def start_supervised(folder: Path, record: Record, job: Job) -> None:
    need = need_of(job, in_sweep=bool(record.sweep))
    arguments = [f"--nproc-per-node={job.ranks_per_node}", str(folder / SCRIPT), "--out", str(folder), *job.flags]
    with contextlib.ExitStack() as cleanup:
        ticket = None
        if need:
            ticket = _join_queue(need)
            cleanup.callback(os.close, ticket.descriptor)
            if not ticket.admit(gpus.emptiest_first):
                (folder / QUEUED).write_text(need.in_words)
        orders = Orders(
            folder=str(folder),
            working_folder=record.working_folder,
            command=[sys.executable, "-P", str(TORCHRUN), *arguments],
            world_size=job.ranks_per_node,
            ticket=(ticket.path, ticket.descriptor) if ticket else None,
            cuda_entries=need.cuda_entries if need else {},
            sync_path=job.sync_path,
        )
        reading, writing = os.pipe()
        pipe = cleanup.enter_context(os.fdopen(writing, "w"))
        cleanup.callback(os.close, reading)
        supervisor = _spawn(folder, job.ranks_per_node, reading, ticket)
        # The record comes before the orders, so that nothing runs that a reader cannot find.
        replace(record, command=["torchrun", *arguments], supervisor=supervisor).write(folder)
        json.dump(asdict(orders), pipe)


def _join_queue(need: Need) -> Ticket:
    """Here and not in the supervisor, so that the queue's order is that of the launches."""
    try:
        return Ticket.take(need.count, need.candidates)
    except OSError as error:
        raise UserError(
            f"Cannot join the queue in {queue_folder()}: {error.strerror}. Set WORKBENCH_QUEUE to a folder on a "
            "local disk that all who train here can write to."
        ) from None


def _spawn(folder: Path, ranks: int, orders: int, ticket: Ticket | None) -> dict[str, float]:
    with (folder / LOG).open("ab") as log:
        pid = subprocess.check_output(
            [sys.executable, "-I", "-S", "-c", GO_BETWEEN, sys.executable, "-m", "workbench.runs.supervisor"],
            stdin=orders,
            stderr=log,
            pass_fds=[ticket.descriptor] if ticket else [],
            env=run_environment(ranks),
            cwd=TORCHRUN.parents[2],  # Where `-m` finds this very package, and no user's file can shadow a module.
        )
    try:
        return identify(psutil.Process(int(pid)))
    except psutil.NoSuchProcess:
        return {}  # The log says why, and the run reads as failed.


def run_environment(ranks: int) -> dict[str, str]:
    loopback = "lo" if psutil.LINUX else "lo0"
    machine = hardware.detect()
    beside_browser = not machine.gpus and "jupyter_client" in sys.modules
    return {
        "OMP_NUM_THREADS": str(max(machine.cores // ranks, 1)),
        # Threads that spin while they wait are a quarter faster on idle cores, and half as fast once one is shared.
        **({"OMP_WAIT_POLICY": "PASSIVE"} if beside_browser else {}),
        **os.environ,
        # DeepSpeed builds its kernels with ninja, which lies beside the interpreter.
        "PATH": os.pathsep.join([str(Path(sys.executable).parent), os.environ.get("PATH", os.defpath)]),
        "CUDA_DEVICE_ORDER": "PCI_BUS_ID",
        "PYTHONUNBUFFERED": "1",
        "GLOO_SOCKET_IFNAME": loopback,
        "NCCL_SOCKET_IFNAME": loopback,
    }
