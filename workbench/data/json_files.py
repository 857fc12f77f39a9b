"""Detects whether a JSON file is JSON Lines, an array of rows, or one object that contains the rows."""

import json
import re
from typing import Any

from ..errors import UserError
from ..recipe.runtime.readers.files import Dialect, open_files
from . import limits
from .conversations import is_chat, is_message
from .hub import SPLIT_NAMES
from .names import context_kind, is_known, is_metadata
from .source import Role, Sniffed, is_empty

ROW_FIELDS = ("data", "rows", "records", "examples", "items")


def starts_as_json(head: str) -> bool:
    return bool(re.match(r'\s*(\[\s*)?\{\s*"(\\.|[^"\\])*"\s*:', head))


def sniff_json(name: str, head: str, dialect: Dialect, role: Role) -> Sniffed:
    """`head` is the start of the file: either all of it, or more characters than the longest row allowed."""
    text = head.lstrip()
    first, _, rest = text.partition("\n")
    if _parses(first) if rest.strip() else _is_one_conversation(first):
        return Sniffed(dialect | {"reader": "json_lines"})
    if not text.startswith("{"):
        is_array = text.startswith("[")
        return Sniffed(dialect | {"reader": "json_array" if is_array else "json_lines"})
    try:
        document, end = json.JSONDecoder().raw_decode(head, len(head) - len(text))
    except json.JSONDecodeError:
        if len(head) <= limits.ROW_CHARACTERS:
            raise
        document, end = _whole_document(name, dialect), len(head)
    shape = None if head[end:].strip() else _table_in(name, document, role)
    if shape is None:
        return Sniffed(dialect | {"reader": "json_array"})
    others = {key: value for key, value in document.items() if shape and key != shape["field"] and not is_empty(value)}
    unread = {key: _may_be_data(key, value) for key, value in others.items()}
    return Sniffed(dialect | {"reader": "json_document"} | shape, unread=unread)


def _may_be_data(key: str, value: Any) -> bool:
    """Whether a field beside the rows may be meant for training, as a version or a description is not."""
    holds_lists = isinstance(value, dict) and any(isinstance(item, list) for item in value.values())
    is_named = context_kind(key) is not None or (is_known(key) and not is_metadata(key) and key != "description")
    return isinstance(value, list) or holds_lists or is_named


def _parses(text: str) -> bool:
    try:
        json.loads(text)
    except ValueError:
        return False
    return True


def _is_one_conversation(line: str) -> bool:
    return bool(re.match(r'\[\s*\{\s*"(role|content|from|value)"', line)) and _parses(line) and is_chat(line)


def _whole_document(name: str, dialect: Dialect) -> Any:
    text = "".join(file.read(limits.DOCUMENT_BYTES + 1) for _, file in open_files(name, dialect))
    if len(text) > limits.DOCUMENT_BYTES:
        raise UserError(
            f"{name} is a single JSON object that is larger than the limit of {limits.DOCUMENT_BYTES // 10**6} MB. "
            "Save its rows as JSON Lines or as an array."
        )
    document, end = json.JSONDecoder().raw_decode(text, text.index("{"))
    if text[end:].strip():
        raise limits.row_too_long(f"{name}, line 1")
    return document


def _table_in(name: str, document: dict[str, Any], role: Role) -> dict[str, str] | None:
    """The dialect options that find the rows in a single object, or None if the object is itself the only row."""
    if {"columns", "data"} <= document.keys() <= {"columns", "data", "index"}:
        raise UserError(
            f"{name} stores its column names separately from its rows. Save it from pandas with orient='records'."
        )
    values = list(document.values())
    tables = [key for key, value in document.items() if isinstance(value, list) and value and _is_row(value[0])]
    if named := [key for key in (*SPLIT_NAMES[role], *ROW_FIELDS) if key in tables]:
        return {"field": named[0]}
    if any(isinstance(value, list) and is_chat(value) for value in values):
        return None
    tables = [key for key in tables if context_kind(key) is None or len(document) == 1]
    if len(tables) > 1:
        raise UserError(
            f"{name} holds several lists of rows: {', '.join(tables)}. Save the one that you want in its own file."
        )
    if tables:
        return {"field": tables[0]}
    if values and all(isinstance(value, list) for value in values):
        return {}
    is_by_index = all(isinstance(value, dict) and list(value) == list(values[0]) for value in values)
    if values and is_by_index and all(key.isdigit() for key in values[0]):
        return {}
    if len(values) > 2 and all(isinstance(value, dict) for value in values):
        raise UserError(f"{name} holds its rows as the values of one object. Save them as an array or as JSON Lines.")
    return None


def _is_row(value: Any) -> bool:
    return is_chat(value) if isinstance(value, list) else isinstance(value, dict) and not is_message(value)
