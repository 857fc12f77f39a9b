"""The part of the workbench that plans the form's job, and keeps that plan true."""

import time
from concurrent.futures import Future
from functools import partial
from pathlib import Path
from typing import Any

import traitlets

from ...errors import UserError
from ...planning.plan import Plan
from ...planning.planner import plan_on, sketch
from ...planning.probe import helper, lookup
from ...planning.probe.facts import TokenFacts
from ...planning.problems import Problem
from ...planning.rows import client
from ...planning.search.auto import CHOSEN_KEYS, settings_of
from ...spec import Spec
from .. import form
from ..background import Poller, explain, in_thread
from ..notices import Notice
from . import suggestions
from .fit_view import fit_view
from .plan_view import checking_view, plan_view, preview_view
from .row_viewer import RowViewer
from .settings_file import SettingsFile
from .spec_file import anchored
from .uploads import Upload

FILE_CHECK_SECONDS = 2


class SetupTab(SettingsFile):
    _plan = traitlets.Dict().tag(sync=True)
    _fit = traitlets.Dict().tag(sync=True)  # Separate from `_plan`, so that it need not wait for it.
    _checking = traitlets.Dict().tag(sync=True)  # How far the check of a large file has come.
    _row = traitlets.Dict().tag(sync=True)
    _tab = traitlets.Unicode("setup").tag(sync=True)

    def _prepare(self) -> None:
        super()._prepare()
        self._planning: Future[Plan]
        self._attempts = 0  # Only the latest attempt's plan is shown.
        self._last: tuple[Plan, Spec] | None = None  # The latest plan that had a memory estimate, and its spec.
        self._viewer = RowViewer(partial(setattr, self, "_row"), self._show_error)
        self._planned_files: object = None  # The stamps of the job's files when its plan was begun.
        self._next_file_check = 0.0
        self._file_poller = Poller(self._follow_files, FILE_CHECK_SECONDS, self._show_error)
        self._upload: Upload | None = None
        self._replan()

    def _use_script(self, script: str) -> None:
        raise NotImplementedError

    def _on_view(self, opened: bool) -> None:
        super()._on_view(opened)
        self._file_poller.wake()

    def _on_tab(self, name: str) -> None:
        self._tab = name
        self._file_poller.wake()

    # Planning.

    def _on_check(self) -> None:
        lookup.forget()
        client.forget()
        self._replan()

    def _replan(self) -> None:
        """Each change is planned in its own thread, so that a slow lookup of a mistyped name delays no later change."""
        with self._lock:
            spec, self._planned_files = self.spec, None
            if self._last and (fit := sketch(spec, *self._last)):
                self._fit = fit_view(fit)
            elif self._fit:
                self._fit = self._fit | {"stale": True}
            self._show_form()
            self._plan = {**self._plan, "pending": True}
            self._attempts += 1
            self._planning = in_thread(partial(self._find_plan, spec, self._attempts), self._show_error)

    def _find_plan(self, spec: Spec, attempt: int) -> Plan:
        """The check of a large file goes on in the background, and the job is planned again when it is done."""
        files = _stamps(spec)
        try:
            found = plan_on(None, spec, keep_checking=lambda _: False)
        except Exception as error:  # The widget is the only place where the user can see an error.
            found = Plan(spec, [Problem("error", f"Planning failed. {explain(error)}")])
        view = plan_view(spec, found)
        if not found.data and attempt == self._attempts:
            view["data"] = _preview(spec)
        with self._lock:
            is_latest = attempt == self._attempts
            self._last = (found, spec) if found.fit and (is_latest or not self._last) else self._last
            if is_latest:
                self._planned_files = files
                self._use_script(found.script or "")
                self._fit, self._checking, self._plan = fit_view(found.fit), checking_view(found.tokens), view
                self._viewer.open(found)
                if found.rows and found.tokens and not found.tokens.is_done:
                    in_thread(partial(self._finish_check, found.rows, attempt), self._show_error)
        return found

    def _finish_check(self, rows: client.JobRows, attempt: int) -> None:
        def show_progress(tokens: TokenFacts) -> bool:
            with self._lock:
                if is_wanted := attempt == self._attempts and self.comm is not None:
                    self._checking = checking_view(tokens)
                return is_wanted

        if rows.check(show_progress).is_done and attempt == self._attempts:
            self._replan()

    def _fresh_plan(self) -> tuple[Spec, Future[Plan]]:
        """A plan of the files as they are now. Only a URL's content can change without its stamp showing it."""
        with self._lock:
            spec = self._checked_spec()
            if "://" in str([spec.train, spec.validation, spec.test, spec.label_names]):
                self._on_check()
            else:
                self._replan()
            return spec, self._planning

    def _follow_files(self) -> bool:
        planned, began = self._planned_files, time.monotonic()
        if planned is not None and began >= self._next_file_check:
            if _stamps(self.spec) != planned and planned is self._planned_files:
                self._board.clear("actions")
                self._replan()
            self._next_file_check = began + 20 * (time.monotonic() - began)  # A folder may hold a million files.
        self._board.drop_outdated()
        return self._views > 0 and self._is_seen and self._tab in ("setup", "script")

    def _on_fastest(self) -> None:
        def choose(spec: Spec) -> None:
            freed: dict[str, Any] = dict.fromkeys(CHOSEN_KEYS, "auto")
            found = plan_on(None, spec.replace(**freed), keep_checking=lambda _: False)
            with self._lock:
                if spec == self.spec:
                    changes = settings_of(found.fit) if found.fit and found.fits else freed
                    why = found.reason if found.fits else "This job does not fit with any strategy."
                    self._change_and_tell("fit", why, changes, folded=True)

        spec = self._checked_spec()
        self._board.show("fit", Notice("note", "Comparing the strategies…"))
        in_thread(partial(choose, spec), self._board.failure_at("fit"))

    def _on_show_row(self, index: int) -> None:
        self._viewer.show(index)

    # Picking.

    def _on_suggest(self, box: str, kind: str, text: str) -> None:
        def suggest() -> None:
            for found in suggestions.SOURCES[kind](text):
                self.send({"kind": "suggestions", "box": box, "text": text, **found})

        in_thread(suggest, self._show_error)

    def _on_pick_file(self, path: str) -> None:
        self._enter("train", form.typed_path(path))

    def _on_upload(self, name: str, size: int, offset: int, content: bytes | memoryview = b"") -> None:
        if offset == 0 or self._upload is None:
            self._upload = Upload(name, size)
        if file := self._upload.add(offset, content):
            self._upload = None
            self._enter("train", form.typed_path(str(file)))


def _stamps(spec: Spec) -> object:
    return lookup.input_stamps(anchored(spec, Path.cwd()))


def _preview(spec: Spec) -> dict[str, Any] | None:
    """The file's own columns and rows, which are most needed when the job cannot be planned with them yet."""
    try:
        return preview_view(*helper.call("workbench.data.preview:preview", spec))
    except (UserError, RuntimeError):  # The plan says why the data cannot be read.
        return None
