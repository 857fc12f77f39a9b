"""Finds the sheet of an Excel workbook that holds the table."""

from itertools import islice
from typing import Any

import openpyxl

from ..errors import UserError
from ..recipe.runtime.readers.files import Dialect, open_files
from ..spec import Spec
from .headers import Rows, sniff_header
from .hub import SPLIT_NAMES
from .names import normalized
from .source import Role, Sniffed

HEAD_ROWS = 300


def sniff_sheet(url: str, dialect: Dialect, settings: Spec, wanted: frozenset[str], role: Role) -> Sniffed:
    skip = 0 if settings.skip_rows == "auto" else settings.skip_rows
    heads: dict[str, Rows] = {}
    for _, file in open_files(url, dialect, "rb"):
        book = openpyxl.load_workbook(file, read_only=True, data_only=True)
        heads = {sheet.title: rows for sheet in book.worksheets if (rows := _head(sheet, skip))}
    if not heads:
        raise UserError(f"{url} has no rows{f' after row {skip}' if skip else ''}. Check the file and skip_rows.")
    sheet = _choose(url, heads, settings.sheet, role)
    table = sniff_header(url, heads[sheet], settings, wanted, unit="row")
    if "width" in table.dialect:
        table.dialect["width"] = max(len(cells) for _, cells in heads[sheet])
    is_a_choice = settings.sheet is None and normalized(sheet) not in SPLIT_NAMES[role]
    unread = {name: is_a_choice or _is_table(rows) for name, rows in heads.items() if name != sheet}
    dialect = dialect | {"reader": "xlsx", "sheet": sheet} | table.dialect
    return Sniffed(dialect, table.header, table.warnings, unread)


def _head(sheet: Any, skip: int) -> Rows:
    sheet.reset_dimensions()
    values = enumerate(islice(sheet.iter_rows(min_row=skip + 1, values_only=True), HEAD_ROWS), skip + 1)
    rows = [(row, ["" if cell is None else str(cell).strip() for cell in cells]) for row, cells in values]
    return [(row, cells) for row, cells in rows if any(cells)]


def _is_table(rows: Rows) -> bool:
    return sum(sum(map(bool, cells)) > 1 for _, cells in rows) > 1


def _choose(url: str, heads: dict[str, Rows], setting: str | None, role: Role) -> str:
    by_name = {normalized(name): name for name in heads}
    own = [by_name[name] for name in SPLIT_NAMES[role] if name in by_name]
    if setting is not None and not (own and role != "train"):
        if normalized(setting) in by_name:
            return by_name[normalized(setting)]
        if role == "train" or len(heads) > 1:
            raise UserError(
                f"{url} has no sheet named {setting!r} that contains rows. Set sheet to one of: {', '.join(heads)}."
            )
    tables = [name for name, rows in heads.items() if _is_table(rows)]
    choices = own or tables or list(heads)
    if len(choices) > 1:
        raise UserError(f"{url} has several sheets with a table. Set sheet to one of: {', '.join(choices)}.")
    return choices[0]
