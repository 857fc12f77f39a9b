"""Detects the separator and the quoting of delimited text, such as CSV and TSV."""

import csv
from collections import Counter
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from itertools import islice

from ..errors import UserError
from ..recipe.runtime.readers.delimited import name_cells, split_lines, split_rows
from ..recipe.runtime.readers.files import Dialect
from ..recipe.runtime.readers.formats import data_suffix
from ..spec import Spec
from . import limits
from .headers import Rows, names_columns, sniff_header
from .records import bounded_lines
from .source import Sniffed

# The order breaks ties. A comma in every row may well be text or a decimal mark, while a tab rarely is.
SEPARATORS = ["\t", ";", ",", "|"]
NO_SEPARATOR = "\x1f"  # Used for a file with a single column, so that its commas are read as text.
HEAD_LINES = 300


def sniff_delimited(
    files: list[str], dialect: Dialect, settings: Spec, wanted: frozenset[str], limit: int | None
) -> Sniffed:
    name, skip = files[0], 0 if settings.skip_rows == "auto" else settings.skip_rows
    head = list(islice(bounded_lines(name, dialect), skip + HEAD_LINES))
    if settings.skip_rows == "auto" and head[0].lower().startswith("sep=") and len(head[0].rstrip("\n")) == 5:
        separator = head[0][4] if settings.separator == "auto" else settings.separator
        settings, skip = settings.replace(skip_rows=1, separator=separator), 1
    if not "".join(head[skip:]).strip():
        raise UserError(f"{name} has no rows after line {skip}. Lower skip_rows.")
    separator = _separator(name, head, skip, settings, wanted)
    rows = _head_rows(head, skip, separator, settings)
    if not rows:
        raise UserError(f"{name} contains only separators and no data. Export it again.")
    table = sniff_header(name, rows, settings, wanted)
    dialect = dialect | {"reader": "csv", "separator": separator, "quoting": settings.quoting} | table.dialect
    has_separators = sum(any(mark in cells[0] for mark in SEPARATORS) for _, cells in rows) > len(rows) / 2
    if separator == NO_SEPARATOR and settings.separator == "auto" and has_separators and not table.header:
        table.warnings.append(
            f"{name} is read as a single column, because no separator gives its rows the same number of fields. "
            "If it has several columns, set separator."
        )
    if settings.quoting != "auto":
        return Sniffed(dialect, table.header, table.warnings)
    quoting = _quoting(files, dialect, None if limit is None else max(limit, limits.SAMPLE_ROWS))
    return Sniffed(dialect | quoting.dialect, table.header, table.warnings + quoting.warnings)


def looks_delimited(head: list[str], wanted: frozenset[str]) -> bool:
    """Whether a file holds a table although its extension does not say so.

    It does if its rows split consistently, and either they split at tabs or the first one has known column names.
    """
    for separator in SEPARATORS:
        rows = _head_rows(head, 0, separator, Spec())
        if len(rows) > 1 and _consistency(rows) >= 0.95:
            is_indented = any(not cells[0] for _, cells in rows[1:])
            if (separator == "\t" and not is_indented) or names_columns(rows[0][1], wanted):
                return True
    return False


def _non_blank(rows: Iterable[tuple[int, list[str]]]) -> Rows:
    kept = []
    with suppress(csv.Error):  # These are only the file's first lines, which may end inside a quoted field.
        for line, cells in rows:
            if any(stripped := [cell.strip() for cell in cells]):
                kept.append((line, stripped))
    return kept


def _head_rows(head: list[str], skip: int, separator: str, settings: Spec) -> Rows:
    dialect = {"separator": separator, "skip": skip, "quoting": settings.quoting is not False}
    rows = _non_blank(split_rows(head, dialect))
    if settings.quoting is False:
        return rows
    by_line = _non_blank(split_lines(head, dialect))
    is_better = len(rows) < 2 or _consistency(by_line) >= max(_consistency(rows), 0.9)
    return by_line if is_better and len(by_line) > len(rows) else rows


def _consistency(rows: Rows) -> float:
    """The share of rows that have the most common number of fields, or 0 if that number is one.

    Title lines above the table barely lower it.
    """
    widths = [len(cells) for _, cells in rows]
    titles = next((index for index, width in enumerate(widths) if width > 1), len(widths))
    if titles == len(widths) or titles >= len(widths) - titles:
        return 0.0
    width, count = max(Counter(widths[titles:]).items(), key=lambda item: item[::-1])
    return count / (len(widths) - titles + titles / 10) if width > 1 else 0.0


def _separator(name: str, head: list[str], skip: int, settings: Spec, wanted: frozenset[str]) -> str:
    if settings.separator != "auto":
        separator = {"tab": "\t", "\\t": "\t", "none": NO_SEPARATOR}.get(settings.separator.lower(), settings.separator)
        if len(separator) != 1 or separator in '"\r\n':
            raise UserError(f"separator cannot be {separator!r}. Give one character, or the word tab or none.")
        return separator
    readings = {separator: _head_rows(head, skip, separator, settings) for separator in SEPARATORS}
    readings = {separator: rows for separator, rows in readings.items() if rows}
    for separator, rows in readings.items():
        if len(rows[0][1]) > 1 and names_columns(rows[0][1], wanted) and all(len(c.split()) < 4 for c in rows[0][1]):
            return separator
    first = next(line for line in head[skip:] if line.strip()).strip().strip('"')
    has_header = any(len(cells) > 1 and names_columns(cells, wanted) for r in readings.values() for _, cells in r[:2])
    if names_columns([first], wanted) and not has_header:
        return NO_SEPARATOR
    best = max(readings, key=lambda separator: _consistency(readings[separator]), default=",")
    if _consistency(readings.get(best, [])) >= 0.7:
        return best
    for separator, rows in readings.items():
        if all(len(cells) > 1 for _, cells in rows):  # The rows differ in width, which a later check reports.
            return separator
    return "\t" if data_suffix(name).lower().startswith(".tsv") else NO_SEPARATOR


@dataclass(frozen=True)
class _Attempt:
    """The result of parsing the files with one way of quoting."""

    rows: int
    error: str | None
    spanning: str | None  # The place of the first row that spans several lines.


def _parse(files: list[str], dialect: Dialect, limit: int | None) -> _Attempt:
    split = split_lines if dialect["reader"] == "csv_lines" else split_rows
    rows, spanning = 0, None
    for name in files:
        line = dialect.get("skip", 0)

        def watched(name: str = name) -> Iterable[tuple[int, list[str]]]:
            nonlocal line, spanning
            for start, cells in split(bounded_lines(name, dialect), dialect):
                breaks = "".join(cells).count("\n")
                line, spanning = start + breaks, spanning or (f"{name}, line {start}" if breaks else None)
                yield start, cells

        try:
            for _ in name_cells(name, watched(), dialect):
                rows += 1
                if rows == limit:
                    return _Attempt(rows, None, spanning)
        except csv.Error as error:
            if "field limit" in str(error):
                raise limits.row_too_long(f"{name}, line {line + 1}") from None
            return _Attempt(rows, f"{name}, line {line + 1}: a quoted field is not closed properly", spanning)
        except UserError:
            raise
        except ValueError as error:
            return _Attempt(rows, str(error), spanning)
    return _Attempt(rows, None, spanning)


def _quoting(files: list[str], dialect: Dialect, limit: int | None) -> Sniffed:
    """Choose the quoting from all the rows, because one stray quote anywhere can swallow the rows that follow it."""
    quoted_dialect, plain_dialect = {"quoting": True}, {"quoting": False}
    line_dialect = {"reader": "csv_lines", "quoting": True}
    quoted = _parse(files, dialect | quoted_dialect, limit)
    if not quoted.error and not quoted.spanning:
        return Sniffed(quoted_dialect)
    by_line = _parse(files, dialect | line_dialect, limit)
    if not quoted.error and by_line.error:
        return Sniffed(quoted_dialect)
    if not quoted.error and dialect["separator"] == NO_SEPARATOR:  # With one column, any line could be a row.
        joined = (
            f"{quoted.spanning}: quotes join several lines into one row. "
            "If the quotes are part of the text, set quoting = false."
        )
        return Sniffed(quoted_dialect, warnings=[joined])
    if not quoted.error and dialect["separator"] != "\t":
        raise UserError(
            f"{quoted.spanning}: a quoted field spans several lines, but each of those lines could also be a complete "
            "row. Set quoting to true if they are one row, or to false if the quotes are part of the text."
        )
    plain = _parse(files, dialect | plain_dialect, limit)
    stray = quoted.error or f"{quoted.spanning}: a quote is not closed on its line"
    if not plain.error and (by_line.error or dialect["separator"] == "\t"):
        warning = f"{stray}, so all quotes are read as part of the text. If that is wrong, set quoting."
        return Sniffed(plain_dialect, warnings=[warning])
    if not by_line.error and not (quoted.error and quoted.spanning and dialect["separator"] == NO_SEPARATOR):
        warning = f"{stray}, so that quote is read as part of the text. If that is wrong, fix the line."
        return Sniffed(line_dialect, warnings=[warning])
    furthest = max(quoted, plain, by_line, key=lambda attempt: attempt.rows if attempt.error else -1)
    raise UserError(
        f"{furthest.error}. Fix that line: a field that contains the separator, a quote or a line break must be "
        "in double quotes. If the line is correct, set separator, quoting or skip_rows."
    )
