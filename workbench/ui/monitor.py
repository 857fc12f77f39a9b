"""A run's live monitor. It is a widget by itself, and also the base class of the workbench."""

import time
import weakref
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import traitlets

from ..runs.display import MimeBundle
from ..runs.fixing import apply_fix
from ..runs.launch.control import request_profile, request_save, request_stop
from ..runs.launch.resuming import resume
from . import assets
from .background import Poller, in_thread
from .base import BaseWidget
from .feed import Feed
from .notices import Notice
from .report import save_report
from .scores_view import scores_view
from .step_viewer import StepViewer

# A run that has ended is still polled this often while it is on screen, because it may be resumed from elsewhere.
IDLE_SECONDS = 3


class Monitor(BaseWidget):
    _esm = assets.module("monitor-widget.js")
    _css = assets.styles(*assets.MONITOR_STYLES)

    _monitor = traitlets.Dict().tag(sync=True)
    _plots = traitlets.Dict().tag(sync=True)
    _samples = traitlets.List(traitlets.Dict()).tag(sync=True)
    _step_rows = traitlets.Dict().tag(sync=True)
    _outcome = traitlets.Dict().tag(sync=True)  # Before and after, for a monitor that has no Results tab beside it.
    _relaunching = traitlets.Bool().tag(sync=True)

    def _prepare(self) -> None:
        self._feed: Feed | None = None
        self._idle_until = 0.0
        self._feed_poller = Poller(self._refresh_monitor, 0.4, self._show_error)
        self._step_viewer = StepViewer(partial(setattr, self, "_step_rows"))
        super()._prepare()

    def _subject_of(self, place: str) -> object:
        if place in ("monitor", "pace"):
            return self._feed and (self._feed.folder, self._feed.state.status)
        return super()._subject_of(place)

    def _watch(self, folder: Path) -> None:
        self._feed, self._idle_until = Feed(folder), 0.0
        self._abandoned = False
        self._step_viewer.close()
        self._remember(run=str(folder))
        self._feed_poller.wake()

    def _on_view(self, opened: bool) -> None:
        super()._on_view(opened)
        self._feed_poller.wake()

    def _refresh_monitor(self) -> bool:
        feed = self._feed
        if feed is None or not self._is_seen:
            return False
        if time.monotonic() >= self._idle_until:
            feed.update()
            shown = feed.view(), feed.plots(), feed.samples()
            if feed is self._feed:
                self._monitor, self._plots, self._samples = shown
                self._board.drop_outdated()
            if feed.state.active:
                self._outcome = {}
            if not feed.state.active and feed is self._feed:
                self._idle_until = time.monotonic() + IDLE_SECONDS
        return feed.state.active or self._views > 0

    def _on_stop(self, folder: str, force: bool) -> None:
        request_stop(Path(folder), force)

    def _on_save(self, folder: str) -> None:
        request_save(Path(folder))

    def _on_profile(self, folder: str) -> None:
        request_profile(Path(folder))

    def _on_step_rows(self, folder: str, step: int | None, start: int = 0) -> None:
        if step is None:
            self._step_viewer.close()
        else:
            self._step_viewer.show(Path(folder), step, start)

    def _on_see_results(self, folder: str) -> None:
        def show(view: dict[str, Any]) -> None:
            self._outcome = {"folder": folder, **view}

        show({"busy": True})
        in_thread(lambda: show(scores_view(Path(folder), is_active=False)), lambda message: show({"error": message}))

    def _on_report(self, folder: str) -> None:
        def save() -> None:
            file, subject = save_report(Path(folder)), self._subject_of("monitor")
            message = f"Wrote {file}. In JupyterLab, press Trust HTML above it to zoom into its charts."
            notice = Notice(
                "success", message, lambda: file.exists() and subject == self._subject_of("monitor"), [str(file)]
            )
            self._board.show("monitor", notice)

        in_thread(save, self._board.failure_at("monitor"))

    def _on_resume(self, folder: str) -> None:
        self._relaunch(lambda: resume(Path(folder), {}))

    def _on_fix(self, folder: str) -> None:
        self._relaunch(lambda: apply_fix(Path(folder)))

    def _relaunch(self, relaunch: Callable[[], Path]) -> None:
        if not self._relaunching:
            self._relaunching = True
            done = in_thread(lambda: self._watch(relaunch()), self._board.failure_at("monitor"))
            done.add_done_callback(lambda _: setattr(self, "_relaunching", False))


_monitors: weakref.WeakValueDictionary[Path, Monitor] = weakref.WeakValueDictionary()


def mimebundle(folder: Path) -> MimeBundle:
    """However often a run is shown, it has one widget and at most one thread."""
    monitor = _monitors.get(folder)
    if monitor is None or monitor.comm is None:
        monitor = _monitors[folder] = Monitor()
    monitor._watch(folder)
    return monitor._repr_mimebundle_() or ({}, {})
