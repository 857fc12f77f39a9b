"""The Predict tab's work. Every function here blocks, and the model runs in a separate process."""

import re
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ..errors import UserError
from ..runs.analysis.summary import figure
from .files import free_path
from .wording import short_path

if TYPE_CHECKING:
    import pandas

ROWS_SHOWN = 20


def columns_of(folder: Path) -> list[str]:
    from ..runs.predict import input_columns  # Imported here, so that the form does not wait for pandas.

    return input_columns(folder)


def for_text(folder: Path, row: dict[str, str]) -> dict[str, Any]:
    from ..runs.predict import predict

    if not any(text.strip() for text in row.values()):
        raise UserError("Type a text to predict for.")
    return _table(predict(folder, [row]), "")


def for_file(folder: Path, file: str) -> dict[str, Any]:
    import pandas

    from ..runs.predict import predict_to_file

    if not file.strip():
        raise UserError("Pick a file to predict for.")
    out = free_path(Path(f"{Path(file).stem}-predictions.csv").absolute())
    predict_to_file(folder, file.strip(), out)
    first_rows = pandas.read_csv(out, nrows=ROWS_SHOWN, dtype=str, keep_default_na=False)
    return _table(first_rows, f"Wrote {short_path(out)}. Its first rows:")


def _table(frame: "pandas.DataFrame", caption: str) -> dict[str, Any]:
    rows = [[_shown(column, str(value)) for column, value in row.items()] for row in frame.to_dict("records")]
    return {"caption": caption, "columns": [str(column) for column in frame.columns], "rows": rows}


def _shown(column: object, text: str) -> str:
    is_our_number = column in ("prediction", "probability") and re.fullmatch(r"-?\d+\.\d{6,}(e-?\d+)?", text)
    return figure(float(text)) if is_our_number else text[:2000]
