"""The workbench: one widget with five tabs."""

import os
from collections.abc import Callable
from concurrent.futures import Future
from pathlib import Path
from typing import Any

import traitlets

from ..errors import UserError
from ..planning.plan import Plan
from ..planning.planner import exported_text
from ..presets import STARTER
from ..runs.launch.launcher import digest_of, start
from ..spec import Spec, SpecLike, as_spec
from . import assets, files
from .background import in_thread
from .notices import Notice
from .run_tabs import RunTabs
from .setup.plan_view import export_caution


class Workbench(RunTabs):
    """Set up a job, see its script, launch it and watch it. Setting `spec` fills the form, and vice versa."""

    _esm = assets.module("workbench.js")
    _css = assets.styles(*assets.MONITOR_STYLES, *assets.WORKBENCH_STYLES)

    _script = traitlets.Dict().tag(sync=True)
    _launching = traitlets.Bool().tag(sync=True)

    def __init__(self, spec: SpecLike | None = None) -> None:
        self.spec = STARTER if spec is None else as_spec(spec)
        super().__init__()
        if isinstance(spec, str | os.PathLike):
            self._adopt_file(Path(spec).absolute())
        self._runs_poller.wake()

    def __repr__(self) -> str:
        return f"Workbench({self.spec!r})"

    def _prepare(self) -> None:
        self._generated = ""
        self._edited: str | None = None
        self._edited_from = ""  # The digest of the generated script that the edits began with.
        self._discarded: tuple[str, str] | None = None  # The edits that were last discarded, and their `_edited_from`.
        self._edit_id = ""
        self._exporter = files.Exporter()
        super()._prepare()

    def _restore(self, memento: dict[str, Any], edits: str | None, tab: str) -> None:
        with self._lock:
            self._restore_form(memento)
            if memento.get("file"):
                self._adopt_file(Path(memento["file"]), memento["file_digest"])
            self._exporter.written |= memento.get("exported", {})
            self._edited, self._edited_from = edits, memento.get("edited_from", "")
            self._show_script()
            self._on_tab(tab)

    # The script.

    def _use_script(self, script: str) -> None:
        self._generated = script
        self._show_script()

    def _on_edit(self, text: str, edit_id: str = "") -> None:
        """`edit_id` is echoed, so that the browser knows which edit has arrived."""
        with self._lock:
            if self._edited is None:
                is_undo = self._discarded and text == self._discarded[0]
                self._edited_from = self._discarded[1] if self._discarded and is_undo else digest_of(self._generated)
            self._edited, self._edit_id = None if text == self._generated else text, edit_id
            self._board.clear("actions")
            self._show_script()

    def _on_discard_edits(self) -> None:
        with self._lock:
            if (edits := self._edited) is not None:
                self._edited, self._discarded = None, (edits, self._edited_from)
                self._show_script()
                message = "Your edits were discarded, and the script follows the form again."
                undo = {"Undo": lambda: self._on_edit(edits)}
                self._board.show("script", Notice("note", message, lambda: not self._has_edits, buttons=undo))

    def _show_script(self) -> None:
        self._has_edits = self._edited is not None
        self._script = {
            "text": self._generated if self._edited is None else self._edited,
            "edit_id": self._edit_id,
            "edited": self._has_edits,
            "behind": self._has_edits and bool(self._generated) and digest_of(self._generated) != self._edited_from,
        }
        self._remember(edited_from=self._edited_from)

    # Launch and Export.

    def _with_previewed(self, use: Callable[[Plan, Spec], None], use_edited: Callable[[str], None]) -> Future[None]:
        """Use the script that the Script tab shows, in a thread.

        The form's job is planned once more, since a click often comes just after a change to the form or to a file.
        """
        with self._lock:
            if (edited := self._edited) is not None:
                self._checked_spec()  # The form still says where the script is launched.
                return in_thread(lambda: use_edited(edited), self._board.failure_at("actions"))
            spec, planning = self._fresh_plan()
        return in_thread(lambda: use(planning.result(), spec), self._board.failure_at("actions"))

    def _on_export(self, path: str) -> None:
        def write(text: str, caution: str = "") -> None:
            file, message = self._exporter.write(text, path)
            self._remember(exported=dict(self._exporter.written))
            subject = self._subject_of("actions")
            notice = Notice(
                "warning" if caution else "success",
                f"{message}\n{caution}".strip(),
                holds=lambda: file.exists() and subject == self._subject_of("actions"),
                files=[str(file)],
            )
            self._board.show("actions", notice)

        def write_edited(script: str) -> None:
            if Path(path).suffix == ".json":
                raise UserError("An edited script builds its own DeepSpeed config. Discard the edits to export one.")
            write(script)

        self._with_previewed(lambda found, _: write(exported_text(found, path), export_caution(found)), write_edited)

    def _on_launch(self) -> None:
        def launch(found: Plan, spec: Spec) -> None:
            self._on_open(str(start(found.checked_script(), spec, predicted_memory=found.predicted_memory)))

        def launch_edited(script: str) -> None:
            self._on_open(str(start(script, cluster=self.spec)))

        if not self._launching:
            launched = self._with_previewed(launch, launch_edited)
            self._launching = True
            launched.add_done_callback(lambda _: setattr(self, "_launching", False))
