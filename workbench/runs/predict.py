"""Predictions from a run's model, made in a separate process so that the caller's memory stays free."""

import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import pandas

from ..errors import UserError
from ..recipe.runtime.tables import write_csv
from ..results.prediction_script import SavedModel, open_model, prediction_script
from ..spec import Spec, anchor_paths
from .launch.local import run_environment
from .store.mirror import fetch_model


def input_columns(folder: Path) -> list[str]:
    return open_model(folder).columns


def predict(folder: Path, data: Any, reading: Spec | None = None) -> pandas.DataFrame:
    """`reading` holds the settings that say how to read the file, for when detection is not enough."""
    columns, model = _predict_columns(folder, data, reading or Spec()), open_model(folder)
    if model.inputs["layout"] == "chat":  # The script holds conversations as JSON.
        columns |= {name: list(map(json.loads, columns[name])) for name in model.columns}
    return pandas.DataFrame(columns)


def predict_to_file(folder: Path, data: Any, out: str | os.PathLike[str], reading: Spec | None = None) -> None:
    out = Path(out)
    if out.is_dir() or not out.absolute().parent.is_dir():
        raise UserError(f"Cannot write {out}. Name a file in a folder that exists.")
    if isinstance(data, str | os.PathLike) and out.resolve() == Path(data).resolve():
        raise UserError(f"The predictions would overwrite their input, {out}. Name another file.")
    write_csv(out, _predict_columns(folder, data, reading or Spec()))


def _predict_columns(folder: Path, data: Any, reading: Spec) -> dict[str, list[Any]]:
    fetch_model(folder)
    model = open_model(folder)
    with tempfile.TemporaryDirectory() as name:
        script, result = Path(name, "predict.py"), Path(name, "predictions.json")
        script.write_text(
            prediction_script(model, _as_location(model, data, Path(name)), reading, result), encoding="utf-8"
        )
        environment = run_environment(ranks=1) | {"HF_DATASETS_CACHE": name}
        command = [sys.executable, str(script)]
        done = subprocess.run(command, env=environment, capture_output=True, text=True, errors="replace", check=False)
        if done.returncode:
            cause = (
                done.stderr.strip().rpartition("\n")[2]
                if done.returncode > 0
                else "it was killed, probably for lack of memory"
            )
            raise UserError(f"Predicting with {folder.name} failed: {cause}")
        return json.loads(result.read_text())


def _as_location(model: SavedModel, data: Any, scratch: Path) -> str:
    if isinstance(data, str | os.PathLike):
        return anchor_paths(os.fspath(data), Path.cwd())
    if isinstance(data, pandas.DataFrame):
        lines = data.rename(columns=str).to_json(orient="records", lines=True, date_format="iso")
    else:
        lines = "".join(json.dumps(_as_record(model, row), default=str) + "\n" for row in data)
    if not lines.strip():
        raise UserError("There are no rows to predict on. Give at least one.")
    (scratch / "inputs.jsonl").write_text(lines, encoding="utf-8")
    return str(scratch / "inputs.jsonl")


def _as_record(model: SavedModel, row: Any) -> dict[str, Any]:
    if isinstance(row, dict):
        return row
    several = isinstance(row, list | tuple) and model.inputs["layout"] not in ("chat", "tags")
    values = list(row) if several else [row]
    if model.has_chat_template and not several and not model.inputs.get("prompt"):
        values += [""] * (len(model.columns) - 1)  # One text is the user's whole message.
    if len(values) != len(model.columns):
        raise UserError(
            f"The model takes {', '.join(model.columns)}. Give {len(model.columns)} per row, not {len(values)}."
        )
    return dict(zip(model.columns, values, strict=True))
