"""Tables in the terminal. rich's tables take a second for a thousand rows, and truncate names that do not fit."""

from collections.abc import Container

import typer
from rich.cells import cell_len

STATUS_COLOURS = {"running": "cyan", "stopping": "yellow", "finished": "green", "failed": "red"}


def print_table(columns: dict[str, list[str]], numeric: Container[str]) -> None:
    """The second column must be the status, which sets each row's colour."""
    padded = []
    for title, values in columns.items():
        cells = [cell if cell.isprintable() else ascii(cell) for cell in (title, *values)]
        width = max(map(cell_len, cells))
        gaps = [" " * (width - cell_len(cell)) for cell in cells]
        padded.append([gap + cell if title in numeric else cell + gap for cell, gap in zip(cells, gaps, strict=True)])
    header, *rows = zip(*padded, strict=True)
    lines = [typer.style("  ".join(row).rstrip(), fg=STATUS_COLOURS.get(row[1].strip())) for row in rows]
    typer.echo("\n".join([typer.style("  ".join(header).rstrip(), bold=True), *lines]))
