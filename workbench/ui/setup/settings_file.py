"""Save and Load, under the form."""

from collections.abc import Callable
from functools import partial
from pathlib import Path

from ...credentials import refuse_credentials
from ...deepspeed_config.importing import import_config
from ...errors import UserError
from ...outputs import file_digest
from ...runs.store.folder import is_run
from ...spec import Spec, changed_keys
from .. import form
from ..notices import Notice
from ..wording import counted
from .form_state import FormState
from .origin import Origin
from .spec_file import anchored, write_spec


class SettingsFile(FormState):
    def _prepare(self) -> None:
        self._file, self._file_digest = "", ""  # The TOML file as it was last loaded or saved.
        super()._prepare()

    def _adopt_file(self, file: Path, digest: str = "") -> None:
        self._file, self._file_digest = str(file), digest or _digest(file)
        self._remember(file=self._file, file_digest=self._file_digest)
        self._settings_path = form.typed_path(self._file)

    def _disown_file(self) -> None:
        """The form holds another job, so Save must ask before it changes the file."""
        self._file = ""
        self._remember(file="")

    def _replace_all(self, spec: Spec, message: str) -> None:
        self._disown_file()
        super()._replace_all(spec, message)

    def _on_load_spec(self, path: str) -> None:
        if not path.strip():
            raise UserError("Pick a file to load: a spec in TOML, or a DeepSpeed config in JSON.")
        file = Path(path.strip()).expanduser().absolute()
        if file.suffix.lower() == ".json":
            imported = import_config(file, self.spec)
            self._take(file, imported.spec, imported.notes, on_undo=lambda: None)
            self.send({"kind": "settings_path"})  # Save cannot write to a DeepSpeed config.
        else:
            spec, self._mistakes = form.with_short_paths(Spec.load(file)), {}
            self._take(file, spec, [], on_undo=self._disown_file)
            self._adopt_file(file)
            self._origin = Origin("")
            self._show_form()

    def _take(self, file: Path, spec: Spec, notes: list[str], on_undo: Callable[[], None]) -> None:
        changes = {key: value for key, value in spec if value != getattr(self.spec, key)}
        outcome = f"changed {counted(len(changes), 'setting')}" if changes else "has the settings that the form had"
        message = "\n".join([f"Loaded {file}, which {outcome}.", *notes])
        self._change_and_tell("settings", message, changes, files=[str(file)], on_undo=on_undo)

    def _on_save_spec(self, path: str) -> None:
        file = Path(path.strip() or "job.toml").expanduser().absolute()
        file = file / "job.toml" if file.is_dir() else file.with_suffix(file.suffix or ".toml")
        if file.suffix.lower() != ".toml":
            raise UserError("The form is saved as TOML. Give a name that ends in .toml.")
        spec = self._checked_spec()
        refuse_credentials(changed_keys(spec))
        if not file.exists():
            return self._save(spec, file)
        if file.name == "spec.toml" and is_run(file.parent):
            raise UserError(f"{file} records how its run was launched. Save under another name.")
        try:
            stored = anchored(Spec.load(file), Path.cwd())
        except UserError as error:
            raise UserError(f"{file} is not a spec, so it was left alone. Give another name.\n{error}") from None
        changes = form.changes_between(*(form.with_short_paths(it) for it in (stored, anchored(spec, Path.cwd()))))
        if not changes or (str(file), _digest(file)) == (self._file, self._file_digest):
            return self._save(spec, file)
        why = "has changed since it was loaded or saved here" if str(file) == self._file else "holds other settings"
        message, digest = f"{file} {why}. Saving would change these, and keep its comments.", _digest(file)
        question = Notice(
            "warning",
            message,
            holds=lambda: spec == self.spec and not self._mistakes and _digest(file) == digest,
            files=[str(file)],
            changes=changes,
            buttons={f"Update {file.name}": partial(self._save, spec, file)},
        )
        return self._board.show("settings", question)

    def _save(self, spec: Spec, file: Path) -> None:
        verb = "Updated" if file.exists() else "Wrote"
        try:
            write_spec(spec, file)
        except OSError as error:
            raise UserError(f"Cannot write {file}: {error.strerror}. Give another path.") from None
        self._adopt_file(file)
        unsaved = " It holds the form's settings, and not your edits to the script." * self._has_edits
        notice = Notice("success", f"{verb} {file}.{unsaved}", lambda: spec == self.spec and file.exists(), [str(file)])
        self._board.show("settings", notice)


def _digest(file: Path) -> str:
    try:
        return file_digest(file)
    except OSError:
        return ""
