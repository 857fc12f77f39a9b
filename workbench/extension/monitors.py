"""The notebook's monitor widget, hosted by the server, so that it can be shown without a kernel."""

import threading
from pathlib import Path
from typing import Any

from ..runs.store.folder import find
from ..ui.feed import Feed
from ..ui.monitor import Monitor

MONITORS_KEPT = 16  # An evicted monitor is rebuilt from its folder when it is next requested.


class ServedMonitor(Monitor):
    """The browser polls for the traits that a kernel would push, so this monitor needs no thread."""

    def __init__(self, folder: Path) -> None:
        super().__init__()
        self._exchanging = threading.Lock()
        self._folder = folder
        self._successor: Path | None = None
        self._watch(folder)

    def exchange(self, message: dict[str, Any] | None) -> dict[str, Any]:
        with self._exchanging:
            if message:
                self._dispatch(self, message, None)
            self._idle_until = 0.0
            self._refresh_monitor()
            successor, self._successor = self._successor, None
            names = {*Monitor.class_own_traits(sync=True), "_notices"} - {"_esm", "_css"}
            return {"traits": self.get_state(names), "successor": successor and str(successor)}

    def _watch(self, folder: Path) -> None:
        """A fix may launch a new run. That run gets its own tab, because a monitor is identified by its folder."""
        if folder == self._folder:
            self._feed = Feed(folder)
            self._step_viewer.close()
        else:
            self._successor = folder

    def _on_view(self, opened: bool) -> None:
        """Views need not be counted, because a closed view simply stops polling."""


_monitors: dict[Path, ServedMonitor] = {}  # The most recently used comes last.
_lock = threading.Lock()


def monitor_of(name: str) -> ServedMonitor:
    folder = find(name)
    with _lock:
        monitor = _monitors[folder] = _monitors.pop(folder) if folder in _monitors else ServedMonitor(folder)
        if len(_monitors) > MONITORS_KEPT:
            _monitors.pop(next(iter(_monitors))).close()  # ipywidgets holds on to every widget until it is closed.
    return monitor


def front_end() -> dict[str, Any]:
    return {"module": str(Monitor._esm), "styles": str(Monitor._css)}
