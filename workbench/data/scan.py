"""Validates every row of a split, using the script's own readers and converters."""

import json
from collections import Counter
from dataclasses import dataclass, field
from functools import lru_cache
from itertools import islice
from typing import Any

from ..errors import UserError
from ..recipe.runtime.readers.messages import as_chat
from ..recipe.runtime.readers.rows import CONVERTERS, follow_keys
from ..recipe.runtime.readers.values import as_label, as_optional
from . import limits
from .records import read_records
from .source import Keys, Source

UNLABELLED = "-1"
NUMBER_STYLES = ("number", "grouped_number", "comma_number")


@dataclass
class Places:
    """Counts the rows that have a certain problem, and remembers where the first few are."""

    count: int = 0
    first: list[str] = field(default_factory=list)

    def add(self, place: str) -> None:
        self.count += 1
        if len(self.first) < 5:
            self.first.append(place)

    def __bool__(self) -> bool:
        return self.count > 0

    def __str__(self) -> str:
        name = self.first[0].rpartition(", ")[0]
        shown = [self.first[0], *(place.removeprefix(f"{name}, ") for place in self.first[1:])]
        return ", ".join(shown) + (f" and {self.count - len(shown):,} more" if self.count > len(shown) else "")


@dataclass
class Targets:
    """The target column parsed both as labels and as numbers, so that a change of task needs no second scan."""

    empty: Places = field(default_factory=Places)
    labels: Counter[str] = field(default_factory=Counter)
    label_places: dict[str, str] = field(default_factory=dict)
    overflow: str | None = None  # Where the labels became too many or too long to count.
    # For each number style, the row, place and value at which it first failed.
    errors: dict[str, tuple[int, str, str]] = field(default_factory=dict)
    ambiguous: tuple[str, str] | None = None  # The place and value of a number that depends on the decimal mark.

    def add(self, row: int, place: str, value: Any, text: str) -> None:
        if not text.strip():
            self.empty.add(place)
            return
        if self.overflow is None:
            label = as_label(value)
            self.labels[label] += 1
            self.label_places.setdefault(label, place)
            if len(self.labels) > limits.CLASSES or len(label) > limits.LABEL_CHARACTERS:
                self.overflow = place
        if len(self.errors) < len(NUMBER_STYLES) and not (text.isdecimal() and len(text) < 300):
            self._add_number(row, place, value)

    def _add_number(self, row: int, place: str, value: Any) -> None:
        readings: set[str] = set()
        for style in NUMBER_STYLES:
            try:
                if style not in self.errors and not (style == "grouped_number" and readings):
                    readings.add(CONVERTERS[style](value))
            except ValueError:
                self.errors[style] = row, place, f"{value!r:.60}"
        if len(readings) > 1 and self.ambiguous is None:
            self.ambiguous = place, repr(value)


@dataclass
class Scan:
    rows: int = 0
    blank: Places = field(default_factory=Places)  # Rows whose inputs are all empty.
    unanswered: Places = field(default_factory=Places)  # Conversations with no assistant message.
    incomplete_columns: set[Keys] = field(default_factory=set)  # Columns in which some row has no value.
    targets: Targets = field(default_factory=Targets)
    last_place: str = ""
    last_record: dict[str, Any] = field(default_factory=dict)

    @property
    def labelled(self) -> int:
        return self.rows - self.targets.labels[UNLABELLED]


@lru_cache(maxsize=32)
def scan(
    source: Source,
    inputs: tuple[Keys, ...],
    target: Keys | None,
    chat: bool,
    limit: int | None,
    kept: int | None = None,
) -> Scan:
    """Read up to `limit` rows, or until `kept` of them have a label other than -1."""
    result = Scan()
    columns = [(keys, list(keys)) for keys in inputs]
    for place, record in islice(read_records(source.found, source.dialect), limit):
        result.rows += 1
        size, filled = 0, False
        try:
            for keys, path in columns:
                value = follow_keys(record, path)
                text = _chat_text(result, place, value) if chat else _text(result, source, keys, value)
                size, filled = size + len(text), filled or bool(text.strip())
            if target is not None:
                keys, value = target, follow_keys(record, list(target))
                text = _text(result, source, keys, value)
                size += len(text)
                result.targets.add(result.rows, place, value, text)
        except ValueError as error:
            column = ".".join(map(str, keys))
            reason = "it contains an unpaired Unicode surrogate" if isinstance(error, UnicodeError) else error
            raise UserError(f"{place}, column {column!r}: {reason}. Fix that row, or change text or target.") from None
        if size > limits.ROW_CHARACTERS:
            raise limits.row_too_long(place)
        if not filled:
            result.blank.add(place)
        result.last_place, result.last_record = place, record
        if kept and result.labelled == kept:
            break
    return result


def _text(result: Scan, source: Source, keys: Keys, value: Any) -> str:
    if value is None and source.is_table:
        raise ValueError("this file's header does not have the column")
    text = as_optional(value)
    if not text and value != "":
        result.incomplete_columns.add(keys)
    if not text.isascii():
        text.encode()  # Raises on an unpaired surrogate, which JSON allows but Arrow cannot store.
    return text


def _chat_text(result: Scan, place: str, value: Any) -> str:
    messages = json.loads(as_chat(value))
    if not any(message["role"] == "assistant" for message in messages):
        result.unanswered.add(place)
    text = "".join(message["content"] for message in messages)
    text.encode()
    return text
