"""Lists the columns of a source, and finds the column that a name refers to."""

import json
import re
from contextlib import suppress
from dataclasses import replace
from functools import lru_cache
from typing import Any

from ..errors import UserError
from ..recipe.runtime.readers.messages import as_message
from ..recipe.runtime.readers.values import follow_keys
from ..spec import suggestion
from .conversations import is_chat
from .names import normalized
from .source import Keys, Source, Survey, is_empty
from .survey import FIRST_ROWS

PREVIEW_CHARACTERS = 200


def list_columns(surveyed: Survey, spellings: dict[str, str]) -> dict[str, Keys]:
    """Map each column's dotted name to its keys.

    The table readers lower-case the column names, so `spellings` maps them back to what the header says.
    """
    branches = {keys[:length] for keys in surveyed.leaves for length in range(1, len(keys))}
    columns: dict[str, Keys] = {}
    for keys in surveyed.leaves:
        name = ".".join(str(key).strip() for key in keys)
        is_padding = re.fullmatch(r"column_\d+", name) and len(surveyed.leaves) > 1
        if keys in surveyed.filled or not (keys in branches or is_padding):
            columns.setdefault(spellings.get(name, name), keys)
    return columns


@lru_cache(maxsize=16)
def with_whole_lists(source: Source, only: str | None = None) -> Source:
    """The source with a column for each whole list, or for the list `only`, in place of one for its first item."""
    columns: dict[str, Keys] = {}
    filled = dict(source.survey.filled)
    for name, keys in source.columns.items():
        if keys[-1] == 0 and (only is None or normalized(name) == normalized(f"{only}.0")):
            if keys in filled:
                filled.setdefault(keys[:-1], filled[keys])
            name, keys = name.removesuffix(".0"), keys[:-1]
        columns[name] = keys
    return replace(source, columns=columns, survey=replace(source.survey, filled=filled))


def column_name(source: Source, keys: Keys) -> str:
    return next((name for name, own in source.columns.items() if own == keys), ".".join(map(str, keys)))


def sample_values(source: Source, keys: Keys) -> list[Any]:
    return [follow_keys(record, keys) for record in source.sample]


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


def column_keys(source: Source, name: str) -> Keys:
    if (keys := find_column(source, name)) is None:
        raise no_such_column(source, name, "Set text and target to columns that it has.")
    return keys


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
        for record in source.sample[:FIRST_ROWS]
    ]


def _shown(value: Any) -> str:
    with suppress(ValueError, TypeError, AttributeError):  # As JSON, a conversation's start would be mostly keys.
        turns = map(as_message, [value] if isinstance(value, dict) else value if isinstance(value, list) else [])
        value = " ".join(f"{turn['role']}: {turn['content']}" for turn in turns) or value
    text = json.dumps(value, ensure_ascii=False, default=str) if isinstance(value, list | dict) else str(value)
    text = "" if value is None else text[: PREVIEW_CHARACTERS + 1].encode(errors="replace").decode()
    return text if len(text) <= PREVIEW_CHARACTERS else text[: PREVIEW_CHARACTERS - 1] + "…"
