"""A run's live monitor: a widget by itself, and the base of the workbench."""

import time
import uuid
import weakref
from collections.abc import Callable
from importlib.resources import files
from pathlib import Path
from typing import Any

import anywidget
import traitlets

from ..runs import Run
from ..runs.control import request_profile, request_save, request_stop
from ..runs.fixing import apply_fix
from ..runs.resuming import resume
from . import assets
from .background import Poller, explain, in_thread
from .cells import tie_to_cell
from .feed import Feed
from .report import save_report
from .wording import short_path

# A run that has ended is still looked at this often while it is on screen, since it may be resumed from elsewhere.
IDLE_SECONDS = 3


class Monitor(anywidget.AnyWidget):
    """The browser never sets a trait. It sends `{action: name, ...}`, which calls the method `_on_<name>`."""

    _esm = assets.module("monitor-widget.js")
    _css = assets.styles("base.css", "meter.css", "monitor.css")

    _comm_id = traitlets.Unicode().tag(sync=True)  # anywidget does not tell a view which model is its own.
    _monitor = traitlets.Dict().tag(sync=True)
    _plots = traitlets.Dict().tag(sync=True)
    _notice = traitlets.Dict().tag(sync=True)
    _relaunching = traitlets.Bool().tag(sync=True)

    def __init__(self) -> None:
        self._feed: Feed | None = None
        self._idle_until = 0.0
        self._views = 0
        self._abandoned = False  # Its last view is gone, as when its notebook is closed.
        self._feed_poller = Poller(self._refresh_monitor, 0.4, self._complain)
        comm_id = uuid.uuid4().hex
        super().__init__(model_id=comm_id, _comm_id=comm_id)
        self.on_msg(self._dispatch)
        tie_to_cell(self)

    def _repr_mimebundle_(self, **options: Any) -> Any:
        tie_to_cell(self)
        return super()._repr_mimebundle_(**options)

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
        self._feed, self._idle_until = Feed(folder), 0.0
        self._abandoned = False
        self._feed_poller.wake()

    def _on_view(self, opened: bool) -> None:
        self._views += 1 if opened else -1
        self._abandoned = self._views <= 0
        if opened:  # Lab misses the changes that come while it restores a notebook's widgets.
            self.send_state(set(self.keys) - {"_esm", "_css", "_layout"})
        self._feed_poller.wake()

    @property
    def _is_seen(self) -> bool:
        return self.comm is not None and not self._abandoned  # A closed widget has no comm.

    def _refresh_monitor(self) -> bool:
        feed = self._feed
        if feed is None or not self._is_seen:
            return False
        if time.monotonic() >= self._idle_until:
            feed.update()
            self._monitor, self._plots = feed.view(), feed.plots()
            if not feed.state.active and feed is self._feed:
                self._idle_until = time.monotonic() + IDLE_SECONDS
        return feed.state.active or self._views > 0

    def _on_stop(self, folder: str, force: bool) -> None:
        request_stop(Path(folder), force)

    def _on_save(self, folder: str) -> None:
        request_save(Path(folder))

    def _on_profile(self, folder: str) -> None:
        request_profile(Path(folder))

    def _on_report(self, folder: str) -> None:
        def save() -> None:
            self._notice = {"severity": "note", "message": f"Wrote {short_path(save_report(Path(folder)))}."}

        in_thread(save, self._complain)

    def _on_resume(self, folder: str) -> None:
        self._go_on(lambda: resume(Path(folder), {}))

    def _on_fix(self, folder: str) -> None:
        self._go_on(lambda: apply_fix(Path(folder)))

    def _go_on(self, relaunch: Callable[[], Path]) -> None:
        if not self._relaunching:
            self._relaunching, self._notice = True, {}
            done = in_thread(lambda: self._watch(relaunch()), self._complain)
            done.add_done_callback(lambda _: setattr(self, "_relaunching", False))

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
