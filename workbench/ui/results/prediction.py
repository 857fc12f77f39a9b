"""The section that predicts for a typed text or a file. The model runs in a separate process."""

import json
import re
from itertools import takewhile
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ...errors import UserError
from ...results.prediction_script import SavedModel, open_model
from ...runs.analysis.summary import Summary, figure
from ...runs.store.events import number
from ..files import free_path
from ..messages import Part, file_part
from ..records import Cell, as_cell
from .section import Section, State, why_no_model

if TYPE_CHECKING:
    import pandas

Row = dict[str, Any]

ROWS_SHOWN = 20
BARS_FOR_ONE_ROW = 30
BARS_FOR_EACH_ROW = 3
OUR_NUMBERS = ("prediction", "probability", "loss", "reward_chosen", "reward_rejected")


class PredictSection(Section):
    name = "predict"

    def describe(self, run: Summary) -> State:
        from ...runs.predict import input_columns  # Imported here, so that the form does not wait for pandas.

        return why_no_model(run) or {"inputs": input_columns(self.folder)}

    def on_text(self, row: dict[str, str]) -> None:
        self._perform("Predicting…", lambda: {"table": for_text(self.folder, row)}, table=None)

    def on_file(self, file: str) -> None:
        self._perform("Predicting…", lambda: {"table": for_file(self.folder, file)}, table=None)


def for_text(folder: Path, row: dict[str, str]) -> dict[str, Any]:
    from ...runs.predict import predict

    if not any(text.strip() for text in row.values()):
        raise UserError("Type a text to predict for.")
    return _table(predict(folder, [row]), [], open_model(folder))


def for_file(folder: Path, file: str) -> dict[str, Any]:
    import pandas

    from ...runs.predict import predict_to_file

    if not file.strip():
        raise UserError("Pick a file to predict for.")
    out = free_path(Path(f"{Path(file).stem}-predictions.csv").absolute())
    predict_to_file(folder, file.strip(), out)
    first_rows = pandas.read_csv(out, nrows=ROWS_SHOWN, dtype=str, keep_default_na=False)
    return _table(first_rows, ["Wrote ", file_part(out), ". Its first rows:"], open_model(folder))


def _table(frame: "pandas.DataFrame", caption: list[Part], model: SavedModel) -> dict[str, Any]:
    records = [{str(column): value for column, value in row.items()} for row in frame.to_dict("records")]
    rows = [_cells(row, model, BARS_FOR_ONE_ROW if len(records) == 1 else BARS_FOR_EACH_ROW) for row in records]
    return {"caption": caption, "columns": list(rows[0] if rows else []), "rows": [list(row.values()) for row in rows]}


def _cells(row: Row, model: SavedModel, bars: int) -> dict[str, Cell]:
    """The file's own columns, which may have any names, are shown before those that the model gives."""
    layout, columns = model.inputs["layout"], list(row)
    given = {*OUR_NUMBERS, "words", "spans", *(f"probability_{label}" for label in model.inputs.get("labels", []))}
    ours = list(takewhile(given.__contains__, columns[columns.index("prediction") :]))
    row = {name: row[name] for name in sorted(columns, key=ours.__contains__)}
    cells = {
        name: _number(value) if name in ours and name in OUR_NUMBERS else as_cell(value) for name, value in row.items()
    }
    if layout == "tags":
        column = next(name for name in (f"input_{model.columns[0]}", model.columns[0]) if name in row)
        cells |= {column: _with_spans(row, column, "words" in ours), "spans": str(len(_as_list(row["spans"])))}
        return {name: cell for name, cell in cells.items() if name not in ours or name not in ("prediction", "words")}
    if layout == "label_sets":
        cells["prediction"] = ", ".join(_as_list(row["prediction"])) or "(no label)"
    elif layout == "labels":  # A class's name may look like a number, or like a formula.
        name = str(row["prediction"])
        cells["prediction"] = name if name in model.inputs.get("labels", [name]) else name.removeprefix("'")
    prefixed = [name for name in ours if name.startswith("probability_")]
    if not prefixed:
        return cells
    chances = [(name.removeprefix("probability_"), number(float(row[name] or 0)) or 0.0) for name in prefixed]
    likeliest = sorted(chances, key=lambda item: -item[1])[:bars]
    for name in [*prefixed, "probability"]:
        cells.pop(name, None)
    title = "probabilities" if "probabilities" not in cells else "predicted probabilities"
    return cells | {title: {"bars": likeliest, "more": len(chances) - len(likeliest)}}


def _number(value: Any) -> Cell:
    is_long_number = re.fullmatch(r"-?\d+\.\d{6,}(e-?\d+)?", str(value))
    return figure(float(value)) if is_long_number else as_cell(value)


def _as_list(cell: Any) -> list[Any]:
    """A file holds its lists as JSON."""
    return json.loads(cell) if isinstance(cell, str) else list(cell)


def _with_spans(row: Row, column: str, is_raw_text: bool) -> Cell:
    """The text with its spans marked. The spans of a list of words count their characters as if spaces joined them."""
    spans = _as_list(row["spans"])
    text = row[column] if is_raw_text else " ".join(_as_list(row[column]))
    if any(text[span["start"] : span["end"]] != span["text"] for span in spans):
        text = text.removeprefix("'")  # The file has it before a text that a spreadsheet would take for a formula.
    parts, end = [], 0
    for span in spans:
        parts += [{"text": text[end : span["start"]]}, {key: span[key] for key in ("text", "label", "probability")}]
        end = span["end"]
    return {"parts": [*parts, {"text": text[end:]}]}
