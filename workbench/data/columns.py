"""Lists the columns of a source, and finds the column that a name refers to."""

import json
import math
import re
from collections.abc import Iterator
from typing import Any

from ..errors import UserError
from ..recipe.runtime.readers.rows import follow_keys
from ..spec import suggestion
from . import limits
from .conversations import is_chat
from .names import context_kind, normalized
from .source import Keys, Source

PREVIEW_ROWS = 5
PREVIEW_CHARACTERS = 200


def list_columns(sample: list[dict[str, Any]], spellings: dict[str, str]) -> dict[str, Keys]:
    """Map each column's dotted name to its keys.

    The table readers lower-case the column names, so `spellings` maps them back to what the header says.
    """
    leaves = dict.fromkeys(keys for record in sample for keys in _leaves(record, ()))
    branches = {keys[:length] for keys in leaves for length in range(1, len(keys))}
    columns: dict[str, Keys] = {}
    for keys in leaves:
        name = ".".join(str(key).strip() for key in keys)
        is_padding = re.fullmatch(r"column_\d+", name) and all(record.get(name) == "" for record in sample)
        if keys not in branches and not (is_padding and len(leaves) > 1):
            columns.setdefault(spellings.get(name, name), keys)
    return columns


def _leaves(value: Any, keys: Keys) -> Iterator[Keys]:
    if not isinstance(value, dict | list) or (keys and _is_one_value(value, keys)):
        yield keys
    elif isinstance(value, dict):
        for key, item in value.items():
            yield from _leaves(item, (*keys, key))
    else:
        yield from _leaves(value[0], (*keys, 0))


def _is_one_value(value: dict[str, Any] | list[Any], keys: Keys) -> bool:
    """Whether a list or an object is one column, and not a column for each of its items."""
    is_tools_or_history = len(keys) == 1 and context_kind(str(keys[0])) in ("tools", "history")
    is_context = is_tools_or_history and (isinstance(value, list) or not value.keys().isdisjoint(("name", "function")))
    return not value or len(keys) >= limits.COLUMN_DEPTH or is_context or is_chat(value)


def sample_values(source: Source, keys: Keys) -> list[Any]:
    return [follow_keys(record, keys) for record in source.sample]


def is_empty(value: Any) -> bool:
    if isinstance(value, str):
        return value.strip() in ("", "[]")
    return value is None or value in ([], {}) or (isinstance(value, float) and math.isnan(value))


def filled_values(source: Source, column: str) -> list[Any]:
    return [value for value in sample_values(source, source.columns[column]) if not is_empty(value)]


def holds_chat(source: Source, keys: Keys) -> bool:
    """Among texts, one that happens to be a conversation in JSON does not make the column one of conversations."""
    values = [value for value in sample_values(source, keys) if not is_empty(value)]
    chats = [value for value in values if is_chat(value)]
    return len(chats) * 2 >= len(values) > 0 or any(not isinstance(value, str) for value in chats)


def find_column(source: Source, name: str) -> Keys | None:
    """Find a column by name. An exact match is preferred to one that differs in letter case or spaces."""
    alike = [column for column in source.columns if normalized(column) == normalized(name)]
    if normalized(name) in source.repeated or (len(alike) > 1 and name not in alike):
        raise UserError(f"{source.name} has more than one column named {name!r}. Rename all but one of them.")
    if alike:
        return source.columns[name if name in alike else alike[0]]
    keys = tuple(int(part) if part.isdecimal() else part for part in name.split("."))
    # Only the first item of a list is offered as a column, but the user may ask for another, as in `answers.1`.
    has_index = any(isinstance(key, int) for key in keys)
    return keys if has_index and any(value is not None for value in sample_values(source, keys)) else None


def no_such_column(source: Source, name: str, fix: str) -> UserError:
    offered = ", ".join(list(source.columns)[:30])
    if source.is_plain_text:
        fix = "The file is read as plain text. If it is a table, set file_format."
    elif "width" in source.dialect:
        fix += " Its first row is read as data. If that row holds the column names, set header = true."
    hint = suggestion(name, source.columns)
    return UserError(f"{source.name} has no column {name!r}. Its columns are: {offered}.{hint} {fix}")


def first_rows(source: Source) -> list[dict[str, str]]:
    return [
        {name: _shown(follow_keys(record, keys)) for name, keys in source.columns.items()}
        for record in source.sample[:PREVIEW_ROWS]
    ]


def _shown(value: Any) -> str:
    text = json.dumps(value, ensure_ascii=False, default=str) if isinstance(value, list | dict) else str(value)
    text = "" if value is None else text[: PREVIEW_CHARACTERS + 1].encode(errors="replace").decode()
    return text if len(text) <= PREVIEW_CHARACTERS else text[: PREVIEW_CHARACTERS - 1] + "…"
