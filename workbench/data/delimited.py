"""The separator and the quoting of CSV, TSV and their kin."""

import csv
from collections import Counter
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from itertools import islice

from ..errors import UserError
from ..recipe.reading.delimited import name_cells, split_lines, split_rows
from ..recipe.reading.files import Dialect
from ..spec import Spec
from . import limits
from .formats import data_suffix
from .headers import Rows, names_columns, sniff_header
from .records import bounded_lines
from .source import Sniffed

# In the order that settles a tie: a comma in every row may well be text or a decimal mark, a tab hardly.
SEPARATORS = ["\t", ";", ",", "|"]
NO_SEPARATOR = "\x1f"  # For a single column, whose commas are text.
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
        raise UserError(f"{name} has no rows, only separators. Export it again.")
    table = sniff_header(name, rows, settings, wanted)
    dialect = dialect | {"reader": "csv", "separator": separator, "quoting": settings.quoting} | table.dialect
    is_parted = sum(any(mark in cells[0] for mark in SEPARATORS) for _, cells in rows) > len(rows) / 2
    if separator == NO_SEPARATOR and settings.separator == "auto" and is_parted and not table.header:
        table.warnings.append(f"{name} is read as one column, as its rows split unevenly. If wrong, set separator.")
    if settings.quoting != "auto":
        return Sniffed(dialect, table.header, table.warnings)
    quoting = _quoting(files, dialect, None if limit is None else max(limit, limits.SAMPLE_ROWS))
    return Sniffed(dialect | quoting.dialect, table.header, table.warnings + quoting.warnings)


def looks_delimited(head: list[str], wanted: frozenset[str]) -> bool:
    """Whether a file whose name promises no table holds one: even tabs, or a header of known names."""
    for separator in SEPARATORS:
        rows = _head_rows(head, 0, separator, Spec())
        if len(rows) > 1 and _evenness(rows) >= 0.95:
            is_indented = any(not cells[0] for _, cells in rows[1:])
            if (separator == "\t" and not is_indented) or names_columns(rows[0][1], wanted):
                return True
    return False


def _filled(rows: Iterable[tuple[int, list[str]]]) -> Rows:
    kept = []
    with suppress(csv.Error):  # The head may end inside a quoted field.
        for line, cells in rows:
            if any(stripped := [cell.strip() for cell in cells]):
                kept.append((line, stripped))
    return kept


def _head_rows(head: list[str], skip: int, separator: str, settings: Spec) -> Rows:
    dialect = {"separator": separator, "skip": skip, "quoting": settings.quoting is not False}
    rows = _filled(split_rows(head, dialect))
    if settings.quoting is False:
        return rows
    by_line = _filled(split_lines(head, dialect))
    is_better = len(rows) < 2 or _evenness(by_line) >= max(_evenness(rows), 0.9)
    return by_line if is_better and len(by_line) > len(rows) else rows


def _evenness(rows: Rows) -> float:
    """The share of rows that have the usual number of fields, where that is more than one. Titles do not count."""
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
    best = max(readings, key=lambda separator: _evenness(readings[separator]), default=",")
    if _evenness(readings.get(best, [])) >= 0.7:
        return best
    for separator, rows in readings.items():
        if all(len(cells) > 1 for _, cells in rows):  # A table with uneven rows, of which the first will be named.
            return separator
    return "\t" if data_suffix(name).lower().startswith(".tsv") else NO_SEPARATOR


@dataclass(frozen=True)
class _Trial:
    rows: int
    fault: str | None
    spanning: str | None  # The first row that runs over several lines.


def _try(files: list[str], dialect: Dialect, limit: int | None) -> _Trial:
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
                    return _Trial(rows, None, spanning)
        except csv.Error as error:
            if "field limit" in str(error):
                raise limits.row_too_long(f"{name}, line {line + 1}") from None
            return _Trial(rows, f"{name}, line {line + 1}: a quoted field does not end as it should", spanning)
        except UserError:
            raise
        except ValueError as error:
            return _Trial(rows, str(error), spanning)
    return _Trial(rows, None, spanning)


def _quoting(files: list[str], dialect: Dialect, limit: int | None) -> Sniffed:
    """Settled by all the rows, since one stray quote anywhere can swallow the rows that follow it."""
    quoted_dialect, plain_dialect = {"quoting": True}, {"quoting": False}
    line_dialect = {"reader": "csv_lines", "quoting": True}
    quoted = _try(files, dialect | quoted_dialect, limit)
    if not quoted.fault and not quoted.spanning:
        return Sniffed(quoted_dialect)
    by_line = _try(files, dialect | line_dialect, limit)
    if not quoted.fault and by_line.fault:
        return Sniffed(quoted_dialect)
    if not quoted.fault and dialect["separator"] == NO_SEPARATOR:  # With one column, any line could be a row.
        joined = f"{quoted.spanning}: quotes join several lines into one row. If they are text, set quoting = false."
        return Sniffed(quoted_dialect, warnings=[joined])
    if not quoted.fault and dialect["separator"] != "\t":
        raise UserError(
            f"{quoted.spanning}: a quote opens a field that runs over several lines, yet each of them would be a "
            "whole row. Set quoting to true if they are one row, or to false if the quotes are text."
        )
    plain = _try(files, dialect | plain_dialect, limit)
    stray = quoted.fault or f"{quoted.spanning}: a quote is not closed on its line"
    if not plain.fault and (by_line.fault or dialect["separator"] == "\t"):
        return Sniffed(plain_dialect, warnings=[f"{stray}, so all quotes are read as text. If wrong, set quoting."])
    if not by_line.fault and not (quoted.fault and quoted.spanning and dialect["separator"] == NO_SEPARATOR):
        return Sniffed(line_dialect, warnings=[f"{stray}, so that quote is read as text. If wrong, mend the line."])
    furthest = max(quoted, plain, by_line, key=lambda trial: trial.rows if trial.fault else -1)
    raise UserError(
        f"{furthest.fault}. Mend that line: a field that holds the separator, a quote or a line break must be in "
        "double quotes. Or set separator, quoting or skip_rows."
    )
