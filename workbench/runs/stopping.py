"""Asking a run to stop. The request is a file, so it cannot come too early for the supervisor to see it."""

from pathlib import Path

from ..errors import UserError
from .folder import KILL_REQUEST, STOP_REQUEST
from .processes import Crew, kill_trees, terminate
from .status import is_supervised_here, read_state


def request_stop(folder: Path, force: bool = False) -> None:
    """Returns at once. The first request lets the run save its model; a second, or a forced one, kills it."""
    if not read_state(folder).active:
        return
    if not is_supervised_here(folder):
        raise UserError(
            f"{folder.name} was not launched by the workbench on this machine, so its processes are out of reach. "
            "Stop it where it was started, with Ctrl-C or SIGTERM."
        )
    force = force or (folder / STOP_REQUEST).exists()
    try:
        for request in (STOP_REQUEST, KILL_REQUEST) if force else (STOP_REQUEST,):
            (folder / request).touch()
    except OSError as error:
        raise UserError(f"Cannot ask {folder.name} to stop: {error.strerror}. Its folder must be writable.") from None
    crew = Crew.of(folder)
    if crew.supervisor:
        return
    if force or not crew.ranks:
        kill_trees(filter(None, [crew.torchrun, *crew.ranks]))
    else:
        terminate(crew.ranks)
