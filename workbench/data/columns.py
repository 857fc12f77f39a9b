"""The columns that records offer, and the one that a name means."""

import json
import re
from collections.abc import Iterator
from typing import Any

from ..errors import UserError
from ..recipe.reading.rows import follow_keys
from ..spec import suggestion
from . import limits
from .names import folded
from .source import Keys, Source

PREVIEW_ROWS = 5
PREVIEW_CHARACTERS = 200


def is_message(value: Any) -> bool:
    return isinstance(value, dict) and ({"role", "content"} <= value.keys() or {"from", "value"} <= value.keys())


def is_chat(value: Any) -> bool:
    if isinstance(value, str):  # A table's cell that holds JSON.
        return bool(re.match(r'\s*\[\s*\{\s*"(role|content|from)"\s*:', value))
    return isinstance(value, list) and any(map(is_message, value[:3]))


def list_columns(sample: list[dict[str, Any]], written: dict[str, str]) -> dict[str, Keys]:
    """By dotted name. `written` gives a table's names back the letter case that its reader takes away."""
    leaves = dict.fromkeys(keys for record in sample for keys in _leaves(record, ()))
    branches = {keys[:length] for keys in leaves for length in range(1, len(keys))}
    columns: dict[str, Keys] = {}
    for keys in leaves:
        name = ".".join(str(key).strip() for key in keys)
        is_padding = re.fullmatch(r"column_\d+", name) and all(record.get(name) == "" for record in sample)
        if keys not in branches and not (is_padding and len(leaves) > 1):
            columns.setdefault(written.get(name, name), keys)
    return columns


def _leaves(value: Any, keys: Keys) -> Iterator[Keys]:
    if isinstance(value, dict) and len(keys) < limits.COLUMN_DEPTH:
        for key, item in value.items():
            yield from _leaves(item, (*keys, key))
    elif isinstance(value, list) and value and not is_chat(value) and len(keys) < limits.COLUMN_DEPTH:
        yield from _leaves(value[0], (*keys, 0))
    else:
        yield keys


def sample_values(source: Source, keys: Keys) -> list[Any]:
    return [follow_keys(record, list(keys)) for record in source.sample]


def find_column(source: Source, name: str) -> Keys | None:
    """An exact name wins over one that differs in letter case or spaces."""
    alike = [column for column in source.columns if folded(column) == folded(name)]
    if folded(name) in source.repeated or (len(alike) > 1 and name not in alike):
        raise UserError(f"{source.name} has more than one column {name!r}. Rename all but one.")
    if alike:
        return source.columns[name if name in alike else alike[0]]
    keys = tuple(int(part) if part.isdecimal() else part for part in name.split("."))
    is_later_item = any(isinstance(key, int) for key in keys)
    return keys if is_later_item and any(value is not None for value in sample_values(source, keys)) else None


def no_such_column(source: Source, name: str, cure: str) -> UserError:
    offered = ", ".join(list(source.columns)[:30])
    if source.is_plain_text:
        cure = "It is read as plain text; if it is a table, set file_format."
    elif "width" in source.dialect:
        cure += " Its first row is read as data; if that names the columns, set header = true."
    return UserError(f"{source.name} has no column {name!r}, only: {offered}.{suggestion(name, source.columns)} {cure}")


def first_rows(source: Source) -> list[dict[str, str]]:
    return [
        {name: _shown(follow_keys(record, list(keys))) for name, keys in source.columns.items()}
        for record in source.sample[:PREVIEW_ROWS]
    ]


def _shown(value: Any) -> str:
    text = json.dumps(value, ensure_ascii=False, default=str) if isinstance(value, list | dict) else str(value)
    text = "" if value is None else text[: PREVIEW_CHARACTERS + 1].encode(errors="replace").decode()
    return text if len(text) <= PREVIEW_CHARACTERS else text[: PREVIEW_CHARACTERS - 1] + "…"
