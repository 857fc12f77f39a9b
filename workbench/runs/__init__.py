"""A run is a folder. The notebook, the server and the command line all read it, and none of them owns the process."""

from .launcher import launch
from .run import Run, list_runs

__all__ = ["Run", "launch", "list_runs"]
