"""Detects where a table starts, and whether its first row is a header."""

import re
from collections import Counter

from ..errors import UserError
from ..spec import Spec
from .names import is_known, names_words_and_tags, normalized
from .source import Sniffed

Rows = list[tuple[int, list[str]]]  # The line number and the cells of each row. Blank rows are left out.
MAX_TITLE_ROWS = 20


def is_numeral(cell: str) -> bool:
    return bool(re.fullmatch(r"[+-]?[.,]?\d[\d.,'\s]*([eE][+-]?\d+)?", cell.strip()))


def filled_width(cells: list[str]) -> int:
    return max((index + 1 for index, cell in enumerate(cells) if cell), default=0)


def names_columns(cells: list[str], wanted: frozenset[str]) -> bool:
    """Whether a row contains a column name that the job asks for, or a common column name."""
    return any(is_known(cell) or normalized(cell) in wanted for cell in cells) and all(len(cell) < 80 for cell in cells)


def sniff_header(name: str, rows: Rows, settings: Spec, wanted: frozenset[str], unit: str = "line") -> Sniffed:
    """Find the dialect's `skip` and, for a table with no header, its `width`. Skipped titles get a warning."""
    start = _table_start(rows, wanted) if settings.skip_rows == "auto" else 0
    (line, first), body = rows[start], [cells for _, cells in rows[start + 1 :]]
    header = _is_header(first, body, wanted) if settings.header == "auto" else settings.header
    if header is None:
        raise UserError(
            f"{name}, {unit} {line}: {', '.join(first)!r:.80} may be column names or the first row of data. "
            "Set header to true or false."
        )
    if start and not header and all(sum(map(bool, cells)) > 1 or not cells[0] for _, cells in rows[:start]):
        start = 0  # The rows above are data with an empty cell, and not a title.
    if start and not header:
        raise UserError(
            f"{name}, {unit} {rows[0][0]}: {' '.join(rows[0][1]).strip()!r:.80} may be a title or a row with a "
            f"missing field. Fix the row, or set skip_rows = {line - 1} if it is a title."
        )
    skip = (line - 1 if start else 0) if settings.skip_rows == "auto" else settings.skip_rows
    dialect = {"skip": skip} if skip else {}
    if not header:
        widths = Counter(filled_width(cells) for _, cells in rows[start:])
        return Sniffed(dialect | {"width": max(widths.most_common(1)[0][0], filled_width(first))})
    title = (
        f"{name}: {unit} {line} is read as the header, and everything above it is skipped as a title. "
        "If that is wrong, set skip_rows."
    )
    return Sniffed(dialect, first, [title] if start else [])


def _table_start(rows: Rows, wanted: frozenset[str]) -> int:
    filled = [sum(map(bool, cells)) for _, cells in rows]
    usual = max(Counter(filled[len(filled) // 3 :]).items(), key=lambda item: item[::-1])[0]
    top = [cells for _, cells in rows[:MAX_TITLE_ROWS]]
    for index, cells in enumerate(top):
        known = sum(is_known(cell) or normalized(cell) in wanted for cell in cells)
        mostly_names = known >= 2 or names_words_and_tags(cells) or (known == 1 and index == 0)
        if mostly_names and filled[index] >= min(usual, 2) and not any(map(is_numeral, cells)):
            return index
    start = next((index for index in range(len(top)) if filled[index] >= usual), 0)
    # pandas writes no name for the index column, so such a header has one filled cell fewer than the rows.
    if start and not top[start - 1][0] and filled[start - 1] == usual - 1 and not _reads_as_names(top[start]):
        return start - 1
    return start


def _reads_as_names(cells: list[str]) -> bool:
    return all(len(cell) <= 40 and len(cell.split()) <= 4 and not is_numeral(cell) for cell in cells)


def _is_header(first: list[str], body: list[list[str]], wanted: frozenset[str]) -> bool | None:
    """Returns None if the first row could be either a header or data."""
    if len(first) > 1 and first == [str(index) for index in range(len(first))]:
        return True  # pandas numbers the columns that have no names.
    named = [cell for cell in first if cell]
    if all(is_known(cell) or normalized(cell) in wanted for cell in named) or names_words_and_tags(named):
        return True
    columns = [[cells[index] for cells in body if len(cells) > index and cells[index]] for index in range(len(first))]
    pairs = [(cell, values) for cell, values in zip(first, columns, strict=True) if cell and values]
    numeric = [cell for cell, values in pairs if sum(map(is_numeral, values)) > len(values) * 0.6]
    has_sentence = any(len(cell) > 60 or re.search(r"\s.*[.!?]$|[。！？]$", cell) for cell in named)
    if words := [cell for cell in numeric if not is_numeral(cell)]:
        # A word above a column of numbers is its name, unless the row is data in which the number is missing or
        # invalid. A row of long texts is ambiguous too, because a survey has its questions as column names.
        is_missing_value = any(cell.lower() in ("nan", "n/a", "na", "null", "inf", "-", "?") for cell in words)
        is_wordy = has_sentence or any(len(cell.split()) > 5 for cell in named)
        return True if names_columns(first, wanted) or not (is_missing_value or is_wordy) else None
    if any(cell in values for cell, values in pairs):
        return False
    if names_columns(first, wanted):
        return True
    if numeric or has_sentence or (len(first) == 1 and len(first[0].split()) > 2):
        return False
    if not _reads_as_names(named):
        return None if any(len(set(values)) <= len(values) / 10 for _, values in pairs) else False
    for cell, values in pairs:
        is_word_above_sentences = " " not in cell and sum(" " in value for value in values) > len(values) * 0.9
        is_not_a_class = len(values) >= 10 and min(Counter(values).values()) >= 3
        if (is_word_above_sentences and len(named) > 1) or is_not_a_class:
            return True
    return None
