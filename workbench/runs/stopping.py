"""Asking a run to stop. The request is a file, so it cannot come too early for the supervisor to see it."""

from pathlib import Path

from ..errors import UserError
from .folder import KILL_REQUEST, STOP_REQUEST
from .processes import Crew, kill_trees, terminate
from .status import is_supervised_here, read_state


def stop_harder(folder: Path, force: bool = False) -> None:
    """The first call lets the run save its model, and a second kills it."""
    request_stop(folder, force or read_state(folder).status == "stopping")


def request_stop(folder: Path, force: bool) -> None:
    """Returns at once. Unless forced, asking again changes nothing, so a double click cannot cost the model."""
    state = read_state(folder)
    if not state.active or (state.status == "stopping" and not force):
        return
    if not is_supervised_here(folder):
        raise UserError(
            f"{folder.name} was not launched by the workbench on this machine, so its processes are out of reach. "
            "Stop it where it was started, with Ctrl-C or SIGTERM."
        )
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
