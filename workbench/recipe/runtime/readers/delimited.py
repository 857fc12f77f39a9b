"""CSV, TSV and their kin."""

import csv
from collections.abc import Iterable, Iterator
from itertools import islice

from .files import Dialect, Records, open_files


def name_cells(name: str, rows: Iterable[tuple[int, list[str]]], dialect: Dialect) -> Records:
    """Name each row's cells by the header, in lower case, or by position where the dialect gives a width."""
    names = [f"column_{index + 1}" for index in range(dialect.get("width", 0))]
    for line, cells in rows:
        cells = [cell if "\n" in cell else cell.strip() for cell in cells]
        if not any(cells):
            if dialect.get("keep_blank") and names and (len(cells) > 1 or len(names) == 1):
                yield f"{name}, line {line}", dict.fromkeys(names, "")
        elif not names:
            while not cells[-1]:
                cells.pop()
            names = [cell.lower() or f"column_{index + 1}" for index, cell in enumerate(cells)]
        elif len(cells) < len(names) or any(cells[len(names) :]):
            raise ValueError(f"{name}, line {line}: the table has {len(names)} columns, this row {len(cells)}")
        else:
            yield f"{name}, line {line}", dict(zip(names, cells, strict=False))


def split_rows(lines: Iterable[str], dialect: Dialect) -> Iterator[tuple[int, list[str]]]:
    """Each row's cells, with the line on which it starts."""
    csv.field_size_limit(10_000_000)
    skip = dialect.get("skip", 0)
    rows = csv.reader(
        islice(lines, skip, None),
        delimiter=dialect["separator"],
        quoting=csv.QUOTE_MINIMAL if dialect["quoting"] else csv.QUOTE_NONE,
        skipinitialspace=True,
        strict=True,
    )
    line = skip + 1
    for cells in rows:
        yield line, cells
        line = skip + rows.line_num + 1


def read_csv(location: str, dialect: Dialect) -> Records:
    for name, file in open_files(location, dialect):
        yield from name_cells(name, split_rows(file, dialect), dialect)


def split_lines(lines: Iterable[str], dialect: Dialect) -> Iterator[tuple[int, list[str]]]:
    for line, text in islice(enumerate(lines, 1), dialect.get("skip", 0), None):
        try:
            yield line, next(split_rows([text], {"separator": dialect["separator"], "quoting": True}))[1]
        except csv.Error:
            yield line, text.rstrip("\n").split(dialect["separator"])


def read_csv_lines(location: str, dialect: Dialect) -> Records:
    """One row a line, where most quotes enclose fields and a few stray ones are text."""
    for name, file in open_files(location, dialect):
        yield from name_cells(name, split_lines(file, dialect), dialect)
