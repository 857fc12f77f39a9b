"""Excel workbooks."""

from openpyxl import load_workbook

from .files import Dialect, Records, open_files


def read_xlsx(location: str, dialect: Dialect) -> Records:
    """Cells are named by the header, in lower case, or by position where the dialect gives a width."""
    for name, file in open_files(location, dialect, "rb"):
        sheet = load_workbook(file, read_only=True, data_only=True)[dialect["sheet"]]
        sheet.reset_dimensions()  # Some programs state a size that is too small, which would hide rows.
        names, first = [f"column_{index + 1}" for index in range(dialect.get("width", 0))], dialect.get("skip", 0) + 1
        for row, values in enumerate(sheet.iter_rows(min_row=first, values_only=True), first):
            cells = ["" if value is None else value.strip() if isinstance(value, str) else value for value in values]
            filled = any(cell != "" for cell in cells)
            if filled and not names:
                names = [str(cell).lower() or f"column_{index + 1}" for index, cell in enumerate(cells)]
            elif filled or (names and dialect.get("keep_blank")):
                unnamed = {f"column_{index + 1}": cells[index] for index in range(len(names), len(cells))}
                yield f"{name}, row {row}", dict(zip(names, cells + [""] * len(names), strict=False)) | unnamed
