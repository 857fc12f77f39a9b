"""Predictions as a file. It imports no torch, since the workbench writes such files too."""

import csv
import json
import re
from pathlib import Path
from typing import Any

from ..choices import chosen


def as_cell(value: Any) -> Any:
    """A spreadsheet runs a cell that starts like a formula; an apostrophe keeps it text. Numbers need none."""
    if isinstance(value, list):
        return json.dumps(value, ensure_ascii=False)
    risky = isinstance(value, str) and re.match(r"\s*[=+\-@]|[\t\r]", value)
    return "'" + value if risky and not re.fullmatch(r"[+-]?[\d.]+(e[+-]?\d+)?", value) else value


def write_csv(path: Path, columns: dict[str, list[Any]]) -> None:
    with path.open("w", encoding="utf-8", newline="") as file:
        csv.writer(file).writerows(map(as_cell, row) for row in [columns, *zip(*columns.values(), strict=True)])


def beside_inputs(inputs: dict[str, list[Any]], predictions: dict[str, list[Any]]) -> dict[str, list[Any]]:
    """Running text is scored in blocks, which do not line up with its lines."""
    if chosen.layout == "tags":
        inputs = {name: list(map(json.loads, cells)) for name, cells in inputs.items()}
    aligned = len(next(iter(inputs.values()))) == len(next(iter(predictions.values()), []))
    renamed = {f"input_{name}" if name in predictions else name: values for name, values in inputs.items()}
    return renamed | predictions if aligned else predictions
