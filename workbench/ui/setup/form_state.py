"""The spec that the form holds, the text in it that is no valid value, and changes that can be undone."""

from collections.abc import Callable, Iterable
from functools import partial
from pathlib import Path
from typing import Any

import traitlets

from ...credentials import credential_problems
from ...errors import UserError
from ...hardware import detect
from ...presets import PRESETS, STARTER
from ...spec import Spec, as_spec, changed_keys
from .. import form
from ..base import BaseWidget
from ..labels import title
from ..messages import in_parts
from ..notices import Notice
from .applicable import unused_by
from .origin import Origin
from .plan_view import problem_view
from .spec_file import anchored

PLACES_ABOUT_THE_FORM = ("actions", "settings", "fit", "train", "model", "start", "cluster")


class FormState(BaseWidget):
    spec = traitlets.Any(STARTER)

    _layout = traitlets.Dict().tag(sync=True)  # What never changes: the controls, the presets and the hardware.
    _form = traitlets.Dict().tag(sync=True)
    _settings_path = traitlets.Unicode("job.toml").tag(sync=True)

    _has_edits = False  # Whether the script has been edited, and so no longer follows the form.

    def _prepare(self) -> None:
        super()._prepare()
        self._hardware = detect()
        self._mistakes: dict[str, dict[str, str]] = {}  # Typed text that is not a valid value, and why.
        self._origin = Origin.of(self.spec)
        self._revision = 0
        self._layout = {"sections": form.sections(), "starts": list(PRESETS), "hardware": str(self._hardware)}
        self.observe(self._follow_spec, "spec")

    def _replan(self) -> None:
        raise NotImplementedError

    def _subject_of(self, place: str) -> object:
        if place in PLACES_ABOUT_THE_FORM:
            return self.spec, dict(self._mistakes), self._has_edits
        return super()._subject_of(place)

    @traitlets.validate("spec")
    def _coerce_spec(self, proposal: dict[str, Any]) -> Spec:
        return as_spec(proposal["value"])

    def _follow_spec(self, change: dict[str, Any]) -> None:
        with self._lock:
            old, new = change["old"], change["new"]
            self._origin = origin if (origin := Origin.of(new)).name else self._origin
            self._origin.follow(new)
            self._mistakes = {key: why for key, why in self._mistakes.items() if getattr(old, key) == getattr(new, key)}
            self._replan()
            self._board.drop_outdated()

    def _checked_spec(self) -> Spec:
        """The spec, unless a field shows other text than its value there."""
        with self._lock:
            for key, mistake in self._mistakes.items():
                raise UserError(f"{mistake['mistake']} Correct {title(key)} first, or reset it.")
            return self.spec

    def _on_type(self, key: str, text: str) -> None:
        with self._lock:
            try:
                self._enter(key, form.from_text(key, text))
            except UserError as error:
                self._note_mistake(key, text, error)

    def _note_mistake(self, key: str, text: str, error: UserError) -> None:
        message = str(error).removesuffix(Spec.model_fields[key].description or "").strip()
        message = message.replace("a valid integer", "a whole number").replace("a valid ", "a ")
        self._mistakes[key] = {"text": text, "mistake": message}
        self._show_form()

    def _enter(self, key: str, value: Any) -> None:
        """Another model or other data takes with it the settings that a preset had for its own."""
        origin, entered = self._origin, self.spec.replace(**{key: value})
        is_new = getattr(entered, key) != getattr(self.spec, key)
        if is_new and (restored := origin.restored(key, entered)):
            self._on_change(restored | {key: value})
            origin.inherited += [*restored, key]
        elif is_new and (resets := origin.resets(key)):
            self._board.clear("train" if key == "model" else "model")  # Two would push the last fields off the screen.
            origin.were_reset[key] = list(resets)
            message = f"Reset {len(resets)} of {origin.owner}'s settings."
            self._change_and_tell(key, message, resets, untold={key: value}, folded=True)
        else:
            self._on_change({key: value})

    def _on_change(self, changes: dict[str, Any]) -> None:
        with self._lock:
            changed = self.spec.replace(**changes)
            self._mistakes = {key: why for key, why in self._mistakes.items() if key not in changes}
            self._origin.follow(changed, touched=changes)
            if changed == self.spec:
                self._show_form()
            self.spec = changed

    def _change_and_tell(
        self,
        place: str,
        message: str,
        changes: dict[str, Any],
        untold: dict[str, Any] | None = None,
        folded: bool = False,
        files: Iterable[str] = (),
        on_undo: Callable[[], None] = lambda: None,
    ) -> None:
        """The notice lists each change and offers to undo them, for as long as any of them stands."""
        with self._lock:
            before, kept, origin = self.spec, untold or {}, self._origin
            inherited = list(origin.inherited)
            self._on_change(changes | kept)
            after, listed = self.spec, form.changes_between(before.replace(**kept), self.spec)

            def standing() -> list[str]:
                return [it["key"] for it in listed if getattr(self.spec, it["key"]) == getattr(after, it["key"])]

            def undo() -> None:
                keys = standing()
                self._on_change({key: getattr(before, key) for key in keys})
                origin.inherited += [key for key in keys if key in inherited]
                self._origin = origin
                self._show_form()
                on_undo()

            if listed:
                notice = Notice("note", message, lambda: bool(standing()), files, listed, folded, {"Undo": undo})
            else:
                notice = Notice("note", message, files=files)
            self._board.show(place, notice)

    def _on_start_from(self, name: str) -> None:
        self._replace_all(PRESETS[name], "" if Origin.of(self.spec).name else "The preset replaced your settings.")

    def _replace_all(self, spec: Spec, message: str) -> None:
        with self._lock:
            before, origin, self._origin = self.spec, self._origin, Origin("")
            for place in ("model", "train", "settings", "fit", "start"):
                self._board.clear(place)
            self._on_change(spec.model_dump())
            self._origin = Origin.of(spec)
            self._show_form()
            if message:
                undo = partial(self._go_back, before, origin)
                self._board.show("start", Notice("note", message, buttons={"Undo": undo}))

    def _go_back(self, spec: Spec, origin: Origin) -> None:
        with self._lock:
            self._origin = origin
            self.spec = spec

    def _show_form(self) -> None:
        values, warning = form.values(self.spec, self._hardware), self._origin.warning(self.spec)
        for key, mistake in self._mistakes.items():
            values[key] |= {"text": mistake["text"], "mistake": in_parts(mistake["mistake"])}
        # The browser must redraw even if an entry was refused or normalized and so changed nothing.
        self._revision += 1
        self._form = {
            "revision": self._revision,
            "values": values,
            "unused": unused_by(self.spec.task),
            "python": form.as_python(self.spec),
            "start": Origin.of(self.spec).name,
            "leftovers": warning and problem_view(*warning),
            "laptop_size": self._origin.laptop_size(self.spec),
        }
        settings = changed_keys(self.spec)
        self._remember(
            settings={key: value for key, value in settings.items() if not any(credential_problems({key: value}))},
            mistakes=dict(self._mistakes),
            origin=[self._origin.name, self._origin.inherited],
            folder=str(Path.cwd()),
        )

    @staticmethod
    def _remembered_spec(memento: dict[str, Any]) -> Spec:
        """A cell may have changed the old kernel's working folder."""
        spec, folder = Spec(**memento["settings"]), Path(memento["folder"])
        return spec if folder == Path.cwd() else anchored(spec, folder)

    def _restore_form(self, memento: dict[str, Any]) -> None:
        with self._lock:
            self._origin, self._mistakes = Origin(*memento["origin"]), memento["mistakes"]
            self._show_form()
