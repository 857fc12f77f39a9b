"""The notebook's own monitor widget, kept by the server, so that it can be shown with no kernel."""

import threading
from pathlib import Path
from typing import Any

from ..runs.folder import find
from ..ui.feed import Feed
from ..ui.monitor import Monitor

MONITORS_KEPT = 16  # One that was let go is rebuilt from its folder when it is next asked for.


class ServedMonitor(Monitor):
    """The browser asks for its traits, where a kernel would push them, so it needs no thread."""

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
            names = Monitor.class_own_traits(sync=True).keys() - {"_esm", "_css"}
            return {"traits": self.get_state(names), "successor": successor and str(successor)}

    def _watch(self, folder: Path) -> None:
        """A fix may launch a new run. That gets a tab of its own, since this monitor is known by its folder."""
        if folder == self._folder:
            self._feed = Feed(folder)
        else:
            self._successor = folder

    def _on_view(self, opened: bool) -> None:
        """Views need no counting: one that has gone has stopped asking."""


_monitors: dict[Path, ServedMonitor] = {}  # The last asked for comes last.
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
