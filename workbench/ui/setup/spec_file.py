"""Writes a spec into a TOML file that exists, and keeps the file's order, its spelling and its comments."""

import codecs
import re
import shutil
import tempfile
from collections import Counter
from collections.abc import MutableMapping
from pathlib import Path
from typing import Any

import tomlkit
from tomlkit.items import Comment, Null, Table, Whitespace

from ...errors import UserError
from ...spec import Spec, anchor_paths, as_toml, with_anchored_paths
from ..form import FILE_KEYS, relative_paths

_STRING_OR_COMMENT = re.compile(
    r'"""(?:\\.|[^\\])*?"{3,5}|\'\'\'.*?\'{3,5}|"(?:\\.|[^"\\])*"|\'[^\']*\'|(#[^\n]*)', re.DOTALL
)


def anchored(spec: Spec, folder: Path) -> Spec:
    names = spec.label_names if len(spec.label_names) > 1 else anchor_paths(spec.label_names, folder)
    return with_anchored_paths(spec, folder).replace(label_names=names)


def write_spec(spec: Spec, file: Path) -> None:
    """The file is replaced only by a text that loads as `spec`."""
    wanted = anchored(spec, Path.cwd())
    values = wanted.model_dump()
    values |= {key: relative_paths(values[key], file.parent) for key in FILE_KEYS}
    whole = as_toml({key: value for key, value in values.items() if value is not None})
    old = file.read_bytes() if file.exists() else b""
    if old:
        stored = anchored(Spec.load(file), Path.cwd())
        changes = {key: values[key] for key, value in wanted if value != getattr(stored, key)}
        text = _updated(old.decode("utf-8-sig").replace("\r\n", "\n"), changes)
    else:
        text = whole
    file.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=file.resolve().parent, prefix=".workbench-") as scratch:
        draft = Path(scratch, file.name)
        encoding = "utf-8-sig" if old.startswith(codecs.BOM_UTF8) else "utf-8"
        draft.write_text(text, encoding=encoding, newline="\r\n" if b"\r\n" in old else "\n")
        if anchored(anchored(Spec.load(draft), file.parent), Path.cwd()) != wanted:
            raise UserError(f"{file} would not load as these settings, so it was left alone. Save under another name.")
        if file.exists():
            shutil.copymode(file, draft)
        draft.replace(file.resolve())


def _updated(text: str, changes: dict[str, Any]) -> str:
    document = tomlkit.parse(text)
    _tie_comments_to_first_table(document)
    _update_table(document, changes)
    updated = tomlkit.dumps(document)
    # A comment goes with the key or the list that it stands in. Its line is then kept, commented out.
    lost, kept = Counter(it[1] for it in _comments(text)) - Counter(it[1] for it in _comments(updated)), {}
    for comment in _comments(text):
        if lost[comment[1]] > 0:
            lost[comment[1]] -= 1
            line = text[text.rfind("\n", 0, comment.start()) + 1 : comment.end()].strip()
            kept[comment.start()] = line if line.startswith("#") else f"# {line}"
    return "\n".join([updated.rstrip("\n"), *kept.values(), ""]) if kept else updated


def _tie_comments_to_first_table(document: tomlkit.TOMLDocument) -> None:
    """tomlkit puts a new key just above the first table, which would part that table from its comments."""
    above: list[int] = []
    for index, (_, item) in enumerate(document.body):
        if isinstance(item, Table):
            for place in reversed(above if not item.is_super_table() else []):
                item.trivia.indent = document.body[place][1].as_string() + item.trivia.indent
                document.body[place] = (None, Null())
            return
        above = [*above, index] if isinstance(item, Comment | Whitespace) else []


def _update_table(table: MutableMapping[str, Any], changes: dict[str, Any]) -> None:
    for key, value in changes.items():
        old = table.get(key)
        if value is None:
            table.pop(key, None)
        elif isinstance(value, dict) and value and isinstance(old, MutableMapping):
            _update_table(old, dict.fromkeys(old) | value)
        elif old != value or isinstance(old, bool) != isinstance(value, bool):
            table[key] = value


def _comments(text: str) -> list[re.Match[str]]:
    return [match for match in _STRING_OR_COMMENT.finditer(text) if match[1]]
