"""The Predict tab's work. Every function here blocks, and the model runs in a separate process."""

import json
import re
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ..errors import UserError
from ..results.prediction_script import open_model
from ..runs.analysis.summary import figure
from .files import free_path
from .wording import short_path

if TYPE_CHECKING:
    import pandas

Row = dict[str, Any]

ROWS_SHOWN = 20
CHARACTERS_SHOWN = 2000
LABELS_SHOWN = 5  # For each of several rows. A single row shows every label.


def columns_of(folder: Path) -> list[str]:
    from ..runs.predict import input_columns  # Imported here, so that the form does not wait for pandas.

    return input_columns(folder)


def for_text(folder: Path, row: dict[str, str]) -> dict[str, Any]:
    from ..runs.predict import predict

    if not any(text.strip() for text in row.values()):
        raise UserError("Type a text to predict for.")
    return _table(predict(folder, [row]), "", open_model(folder).inputs["layout"])


def for_file(folder: Path, file: str) -> dict[str, Any]:
    import pandas

    from ..runs.predict import predict_to_file

    if not file.strip():
        raise UserError("Pick a file to predict for.")
    out = free_path(Path(f"{Path(file).stem}-predictions.csv").absolute())
    predict_to_file(folder, file.strip(), out)
    first_rows = pandas.read_csv(out, nrows=ROWS_SHOWN, dtype=str, keep_default_na=False)
    return _table(first_rows, f"Wrote {short_path(out)}. Its first rows:", open_model(folder).inputs["layout"])


def _table(frame: "pandas.DataFrame", caption: str, layout: str) -> dict[str, Any]:
    """A cell is a text, or one of the objects that predict.js draws."""
    rows = [{str(column): value for column, value in row.items()} for row in frame.to_dict("records")]
    if layout == "label_sets":
        rows = [_with_labels(row, None if len(rows) == 1 else LABELS_SHOWN) for row in rows]
    elif layout == "tags":
        rows = list(map(_with_spans, rows))
    else:
        rows = [{column: _shown(column, str(value)) for column, value in row.items()} for row in rows]
    return {"caption": caption, "columns": list(rows[0] if rows else []), "rows": [list(row.values()) for row in rows]}


def _shown(column: str, text: str) -> str:
    is_our_number = column in ("prediction", "probability") and re.fullmatch(r"-?\d+\.\d{6,}(e-?\d+)?", text)
    return figure(float(text)) if is_our_number else text[:CHARACTERS_SHOWN]


def _as_list(cell: Any) -> list[Any]:
    """A file holds its lists as JSON."""
    return json.loads(cell) if isinstance(cell, str) else list(cell)


def _with_labels(row: Row, limit: int | None) -> Row:
    columns = list(row)
    outputs = columns.index("prediction")
    chances = {column.removeprefix("probability_"): float(row[column]) for column in columns[outputs + 1 :]}
    likeliest = sorted(chances.items(), key=lambda item: -item[1])[:limit]
    return {column: str(row[column])[:CHARACTERS_SHOWN] for column in columns[:outputs]} | {
        "prediction": ", ".join(_as_list(row["prediction"])) or "(no label)",
        "probabilities": {"bars": likeliest, "more": len(chances) - len(likeliest)},
    }


def _with_spans(row: Row) -> Row:
    """The text with its spans marked. The spans of a list of words count their characters as if spaces joined them."""
    column, spans = next(iter(row)), _as_list(row["spans"])
    text = row[column] if "words" in row else " ".join(_as_list(row[column]))
    if any(text[span["start"] : span["end"]] != span["text"] for span in spans):
        text = text.removeprefix("'")  # The file has it before a text that a spreadsheet would take for a formula.
    parts, end = [], 0
    for span in spans:
        parts += [{"text": text[end : span["start"]]}, {key: span[key] for key in ("text", "label", "probability")}]
        end = span["end"]
    return {column: {"parts": [*parts, {"text": text[end:]}]}, "spans": str(len(spans))}
