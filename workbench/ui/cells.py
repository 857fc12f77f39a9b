"""Closes the widgets that a cell leaves behind when it is run again. ipywidgets would keep each forever."""

import weakref
from typing import Any

from IPython.core.getipython import get_ipython
from ipywidgets import Widget

# For each widget, the cells that made or showed it, and the execution of each that did so.
_cells: weakref.WeakKeyDictionary[Widget, dict[str, str]] = weakref.WeakKeyDictionary()


def tie_to_cell(widget: Widget) -> None:
    if (shell := get_ipython()) and (running := _running_cell()):
        cell, execution = running
        _cells.setdefault(widget, {})[cell] = execution
        shell.events.register("post_run_cell", _close_leftovers)  # Registering it again changes nothing.


def _running_cell() -> tuple[str, str] | None:
    """None outside a kernel, and with a front end that does not name its cells."""
    request: dict[str, Any] = getattr(get_ipython(), "get_parent", dict)()
    cell = request.get("metadata", {}).get("cellId")
    return (cell, request["header"]["msg_id"]) if cell else None


def _close_leftovers(_: object) -> None:
    cell, execution = _running_cell() or ("", "")
    # A widget bound to a variable may be shown again. IPython's variables for past outputs start with an underscore.
    names = shell.user_ns if (shell := get_ipython()) else {}
    named = {id(value) for name, value in names.items() if not name.startswith("_")}
    for widget, cells in list(_cells.items()):
        if cells.get(cell, execution) != execution:
            del cells[cell]
        if not cells and id(widget) not in named:
            del _cells[widget]
            widget.close()
