"""Reads a split once, to find all its columns and to draw the sample of rows that proposals are made from."""

from collections.abc import Iterator
from random import Random
from typing import Any

from ..errors import UserError
from ..recipe.runtime.readers.files import Records
from . import limits
from .conversations import is_chat
from .names import context_kind
from .source import Keys, Survey, is_empty

FIRST_ROWS = 5  # These are always in the sample, for the preview.
SAMPLE_CHARACTERS = 20_000_000


def survey(records: Records) -> Survey:
    """The sample is spread over all the rows, and also has the first row that gives each column a value."""
    result, random = Survey(), Random(0).random
    settled: set[str] = set()  # The columns that are known to have a value, and that have no columns inside them.
    # A row is sampled while its draw is below `share`, which is halved whenever the sample grows too large.
    drawn: list[tuple[float, int, str, dict[str, Any]]] = []
    share, count, size = 1.0, 0, 0
    for row, (place, record) in enumerate(records):
        is_new = not settled.issuperset(record) and _add_columns(result, settled, place, record)
        draw = -1.0 if is_new or row < FIRST_ROWS else random()
        if draw < share:
            drawn.append((draw, length := _length(record), place, record))
            count, size = count + (draw >= 0), size + length * (draw >= 0)
            while count > limits.SAMPLE_ROWS or size > SAMPLE_CHARACTERS:
                share /= 2
                drawn = [item for item in drawn if item[0] < share]
                lengths = [length for draw, length, _, _ in drawn if draw >= 0]
                count, size = len(lengths), sum(lengths)
    result.places, result.sample = [item[2] for item in drawn], [item[3] for item in drawn]
    return result


def _add_columns(result: Survey, settled: set[str], place: str, record: dict[str, Any]) -> bool:
    """Returns whether the row shows something that no earlier row did."""
    known = len(result.filled) + len(result.longer_lists)
    for name, column in record.items():
        if name in settled:
            continue
        for keys, value in _leaves(result, place, column, (name,)):
            if keys in result.filled:
                continue
            # An object whose keys are ids would give a column for each row.
            is_listed = keys in result.leaves or len(result.leaves) < limits.NESTED_COLUMNS
            listed = keys if is_listed else keys[:1]
            result.leaves.setdefault(listed)
            if not is_empty(value):
                result.filled.setdefault(listed, place)
                if len(listed) == 1:
                    settled.add(name)
    if len(result.leaves) > limits.COLUMNS:
        raise UserError(f"{place}: the data has more than the limit of {limits.COLUMNS:,} columns. Remove some.")
    return len(result.filled) + len(result.longer_lists) > known


def _leaves(result: Survey, place: str, value: Any, keys: Keys) -> Iterator[tuple[Keys, Any]]:
    if not isinstance(value, dict | list) or _is_one_value(value, keys):
        yield keys, value
    elif isinstance(value, dict):
        for key, item in value.items():
            yield from _leaves(result, place, item, (*keys, key))
    else:
        if len(value) > 1 and len(result.longer_lists) < limits.NESTED_COLUMNS:
            result.longer_lists.setdefault(keys, place)
        yield from _leaves(result, place, value[0], (*keys, 0))


def _is_one_value(value: dict[str, Any] | list[Any], keys: Keys) -> bool:
    """Whether a list or an object is one column, and not a column for each of its items."""
    is_tools_or_history = context_kind(str(keys[-1])) in ("tools", "history")
    is_context = is_tools_or_history and (isinstance(value, list) or not value.keys().isdisjoint(("name", "function")))
    return not value or len(keys) >= limits.COLUMN_DEPTH or is_context or is_chat(value)


def _length(value: Any) -> int:
    """Roughly the characters in a record. It does not recurse, since a record may be nested very deeply."""
    length, pending = 0, [value]
    while pending:
        item = pending.pop()
        length += len(item) if isinstance(item, str | bytes) else 8
        if isinstance(item, dict | list):
            pending.extend(item.values() if isinstance(item, dict) else item)
    return length
