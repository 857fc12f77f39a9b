"""Summarizes the sampled values of a column."""

import re
from dataclasses import dataclass

from .columns import filled_values, holds_chat
from .headers import is_numeral
from .source import Source

_NOT_FREE_TEXT = re.compile(r"https?://\S+|\d{4}-\d\d-\d\d\S*( [\d:.+]+)?|[\w-]*\d[\w-]*", re.ASCII)


@dataclass(frozen=True)
class ColumnStats:
    """What the sampled values of one column look like."""

    is_chat: bool
    is_numeric: bool
    is_counter: bool  # The values are increasing integers, like row ids.
    is_categorical: bool
    is_free_text: bool
    distinct: int  # The number of different values.
    length: float  # The mean number of characters.


def column_stats(source: Source, column: str) -> ColumnStats:
    values = filled_values(source, column)
    texts = [str(value).strip() for value in values if not isinstance(value, list | dict | bytes)]
    count, distinct = len(texts), len(set(texts))
    length = sum(map(len, texts)) / max(count, 1)
    numeric = sum(map(is_numeral, texts)) > count / 2
    whole = [int(text) for text in texts if text.isdecimal() and len(text) < 19]
    return ColumnStats(
        is_chat=holds_chat(source, source.columns[column]),
        is_numeric=numeric,
        is_counter=len(whole) == count == distinct > 2 and whole == sorted(whole),
        is_categorical=0 < distinct <= min(max(2, count / 2), 100) and length <= 30,
        is_free_text=not numeric and sum(not _NOT_FREE_TEXT.fullmatch(text) for text in texts) > count / 2,
        distinct=distinct,
        length=length,
    )
