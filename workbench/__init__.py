"""Train Hugging Face models from a notebook. The names in `__all__` are the whole public API."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from .planning import export, plan
    from .runs import Run, launch, list_runs, sweep
    from .spec import Spec
    from .ui import Workbench

__all__ = ["Run", "Spec", "Workbench", "export", "launch", "list_runs", "plan", "sweep"]

# Imported on first use, so that `import workbench` costs nothing and the command line never loads the widgets.
_HOMES = {
    "Run": "runs",
    "Spec": "spec",
    "Workbench": "ui",
    "export": "planning",
    "launch": "runs",
    "list_runs": "runs",
    "plan": "planning",
    "sweep": "runs",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'workbench' has no attribute {name!r}")
    return getattr(import_module(f".{_HOMES[name]}", __name__), name)


def __dir__() -> list[str]:
    return __all__
