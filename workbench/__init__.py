"""Train Hugging Face models from a notebook. The names in `__all__` are the whole public API."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from .runs import display as _display

if TYPE_CHECKING:
    from pathlib import Path

    from .planning.planner import export, plan
    from .runs.run import Run, launch, list_runs
    from .runs.sweeps.sweep import sweep
    from .spec import Spec
    from .ui.widget import Workbench

__all__ = ["Run", "Spec", "Workbench", "export", "launch", "list_runs", "plan", "sweep"]

# Each name is imported on first use, so that `import workbench` is instant and the command line never loads the
# widgets.
_MODULES = {
    "Run": "runs.run",
    "Spec": "spec",
    "Workbench": "ui.widget",
    "export": "planning.planner",
    "launch": "runs.run",
    "list_runs": "runs.run",
    "plan": "planning.planner",
    "sweep": "runs.sweeps.sweep",
}


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module 'workbench' has no attribute {name!r}")
    return getattr(import_module(f".{_MODULES[name]}", __name__), name)


def __dir__() -> list[str]:
    return __all__


def _render_monitor(folder: "Path") -> _display.MimeBundle:
    from .ui.monitor import mimebundle  # Only a notebook needs the widgets, which are slow to import.

    return mimebundle(folder)


_display.register_renderer(_render_monitor)
