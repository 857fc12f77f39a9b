"""A run is a folder. The notebook, the server and the command line all read it, and none of them owns the process."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from .launcher import launch
    from .run import Run, list_runs
    from .sweeps import sweep

__all__ = ["Run", "launch", "list_runs", "sweep"]

# Imported on first use: every queued run has a supervisor, which must stay small.
_HOMES = {"Run": "run", "launch": "launcher", "list_runs": "run", "sweep": "sweeps"}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f".{_HOMES[name]}", __name__), name)
