"""A run's live monitor: a widget by itself, and the base of the workbench."""

import weakref
from importlib.resources import files
from pathlib import Path
from typing import Any

import anywidget
import traitlets

from ..runs import Run
from ..runs.stopping import request_stop
from . import assets
from .background import Poller, explain
from .feed import Feed


class Monitor(anywidget.AnyWidget):
    """The browser never sets a trait. It sends `{action: name, ...}`, which calls the method `_on_<name>`."""

    _esm = assets.module("monitor-widget.js")
    _css = assets.styles("base.css", "monitor.css")

    _monitor = traitlets.Dict().tag(sync=True)
    _plots = traitlets.Dict().tag(sync=True)
    _notice = traitlets.Dict().tag(sync=True)

    def __init__(self) -> None:
        self._feed: Feed | None = None
        self._views = 0
        self._abandoned = False  # Its last view is gone, as when its cell is run again.
        self._feed_poller = Poller(self._refresh_monitor, 0.4, self._complain)
        super().__init__()
        self.on_msg(self._dispatch)

    def _dispatch(self, _: object, message: dict[str, Any], __: object) -> None:
        arguments = dict(message)
        try:
            getattr(self, f"_on_{arguments.pop('action')}")(**arguments)
        except Exception as error:  # ipywidgets would send it to a log that nobody has open.
            self._complain(explain(error))

    def _complain(self, message: str) -> None:
        self._notice = {"severity": "error", "message": message}

    def _on_dismiss(self) -> None:
        self._notice = {}

    def _watch(self, folder: Path) -> None:
        self._feed = Feed(folder)
        self._abandoned = False
        self._feed_poller.wake()

    def _on_view(self, opened: bool) -> None:
        self._views += 1 if opened else -1
        self._abandoned = self._views <= 0
        self._feed_poller.wake()

    @property
    def _is_seen(self) -> bool:
        return self.comm is not None and not self._abandoned  # A closed widget has no comm.

    def _refresh_monitor(self) -> bool:
        feed = self._feed
        if feed is None or not self._is_seen:
            return False
        feed.update()
        self._monitor, self._plots = feed.view(), feed.plots()
        return feed.state.active

    def _on_stop(self, folder: str, force: bool) -> None:
        request_stop(Path(folder), force)

    def _on_plotly(self) -> None:
        """For front ends with no Jupyter Server of ours behind them, such as VS Code and Colab."""
        self.send({"kind": "plotly"}, [(files("plotly") / "package_data" / "plotly.min.js").read_bytes()])


_monitors: weakref.WeakValueDictionary[Path, Monitor] = weakref.WeakValueDictionary()


def mimebundle(run: Run) -> Any:
    """However often a run is shown, it has one widget and at most one thread."""
    monitor = _monitors.get(run.folder)
    if monitor is None or monitor.comm is None:
        monitor = _monitors[run.folder] = Monitor()
    monitor._watch(run.folder)
    data, metadata = monitor._repr_mimebundle_() or ({}, {})
    return {**data, "text/plain": repr(run)}, metadata
