"""Makes a widget again in a new kernel, from what the browser has kept of it. The JupyterLab extension calls this."""

import json
from pathlib import Path

from ipywidgets.widgets.widget import _instances  # ipywidgets has no public way to look a widget up.

from .monitor import Monitor
from .widget import Workbench


def revive(model_id: str, stored: str) -> None:
    """It gets the same id, so that the notebook's output, saved or not, still names it."""
    if model_id in _instances:  # Another browser tab came first.
        return
    state = json.loads(stored)
    memento = state["memento"]
    kind = Workbench if "settings" in memento else Monitor
    widget = kind.__new__(kind)
    widget._comm_id = model_id
    if isinstance(widget, Workbench):
        Workbench.__init__(widget, Workbench._remembered_spec(memento))
        widget._restore(memento, state["edits"], state["tab"])
    else:
        Monitor.__init__(widget)
    if (run := memento.get("run")) and Path(run).is_dir():
        widget._watch(Path(run))
    for message in state["unanswered"]:
        widget._dispatch(widget, message, None)
