"""Asking a run to stop, to save or to profile itself, and deleting one. Nothing here waits for the run."""

import shutil
import signal
from pathlib import Path

import psutil

from ..errors import UserError
from . import slurm
from .folder import EVENTS, KILL_REQUEST, PROFILE_REQUEST, SCRIPT, STOP_REQUEST, runs_root
from .processes import Crew, handles, kill_trees, ranks_of, send
from .progress import glance
from .record import Record
from .status import is_current, read_state


def stop_harder(folder: Path, force: bool = False) -> None:
    """The first call lets the run save a checkpoint and its model, and a second kills it."""
    request_stop(folder, force or read_state(folder).status == "stopping")


def request_stop(folder: Path, force: bool) -> None:
    """Unless forced, asking again changes nothing, so a double click cannot cost the checkpoint."""
    state = read_state(folder)
    if not state.active or (state.status == "stopping" and not force):
        return
    if not state.within_reach:
        raise UserError(_out_of_reach(folder, "Stop it where it was started, with Ctrl-C or SIGTERM."))
    try:
        # The request is a file, so it cannot come too early for the supervisor to see it.
        for request in (STOP_REQUEST, KILL_REQUEST) if force else (STOP_REQUEST,):
            (folder / request).touch()
    except OSError as error:
        raise UserError(f"Cannot ask {folder.name} to stop: {error.strerror}. Its folder must be writable.") from None
    record = Record.read(folder)
    if record.slurm_job:
        slurm.cancel(record.slurm_job, "USR1" if _is_training(folder, record) and not force else None)
    elif not (crew := Crew.of(folder)).supervisor:
        if force or not crew.ranks:
            kill_trees(filter(None, [crew.torchrun, *crew.ranks]))
        else:
            send(crew.ranks, signal.SIGTERM)


def request_save(folder: Path) -> None:
    """The run writes a checkpoint at the end of its step, and goes on."""
    state, record = read_state(folder), Record.read(folder)
    if state.status == "running" and not state.within_reach:
        raise UserError(_out_of_reach(folder, "Send SIGUSR2 to its ranks where it was started."))
    if state.status != "running" or not _is_training(folder, record):
        raise UserError(f"{folder.name} is not training, so it has nothing new to save.")
    if record.slurm_job:
        slurm.cancel(record.slurm_job, "USR2")
        return
    crew = Crew.of(folder)
    ranks = ranks_of(crew.torchrun) if crew.torchrun else crew.ranks  # The supervisor's list may lag behind.
    if not ranks or not all(handles(rank, signal.SIGUSR2) for rank in ranks):
        raise UserError(f"The script of {folder.name} cannot save on request: it does not handle SIGUSR2.")
    try:
        send(ranks, signal.SIGUSR2)
    except psutil.AccessDenied:
        raise UserError(f"{folder.name} is another user's run. Ask them to save it.") from None


def request_profile(folder: Path) -> None:
    """The run traces its next steps, and tells of the file in a `trace` event."""
    state = read_state(folder)
    if state.status == "running" and not state.within_reach:
        raise UserError(_out_of_reach(folder, f"Create a file named {PROFILE_REQUEST} in its folder there."))
    if state.status != "running":
        raise UserError(f"{folder.name} is not running, so it has no steps to profile.")
    try:
        if PROFILE_REQUEST.encode() not in (folder / SCRIPT).read_bytes():
            raise UserError(f"The script of {folder.name} cannot profile on request. Export it anew.")
        (folder / PROFILE_REQUEST).touch()
    except OSError as error:
        raise UserError(f"Cannot ask {folder.name} for a profile: {error.strerror}.") from None


def delete(folder: Path) -> None:
    """Only what is listed in the runs folder; and of a link there, only the link."""
    entries = [runs_root() / folder.name] if folder.parent == runs_root().resolve() else runs_root().glob("*")
    entry = next((entry for entry in entries if entry.resolve() == folder), None)
    if entry is None:
        raise UserError(f"{folder} is not in {runs_root()}. Delete it by hand.")
    if read_state(folder).active:
        raise UserError(f"{folder.name} has not ended. Stop it first.")
    try:
        entry.unlink() if entry.is_symlink() else shutil.rmtree(entry)
    except OSError as error:
        raise UserError(f"Cannot delete {folder}: {error.strerror}.") from None


def _is_training(folder: Path, record: Record) -> bool:
    progress = glance(folder / EVENTS)
    return is_current(progress.latest, record) or is_current(progress.start, record)


def _out_of_reach(folder: Path, cure: str) -> str:
    return f"{folder.name} is a copy, or was not launched by the workbench on this machine. {cure}"
