"""A run's steps as a DataFrame, without those that a resume went back over."""

import os
from pathlib import Path

import numpy
import pandas
import pyarrow
import pyarrow.json

from .events import EventReader, step_of
from .folder import open_to_read

STEP_COLUMNS = ["step", "loss", "grad_norm", "learning_rate", "tokens_per_second", "tflops", "mfu", "memory", "time"]


def step_table(path: Path) -> pandas.DataFrame:
    try:
        events = _read_at_once(path)
    except (OSError, KeyError, pyarrow.ArrowException):
        events = _read_line_by_line(path)
    steps = events[_still_stands(events)].drop(columns="event").dropna(axis="columns", how="all")
    columns = list(dict.fromkeys([*STEP_COLUMNS, *steps.columns]))
    return steps.reindex(columns=columns).astype({"step": "int64"}).reset_index(drop=True)


def _read_at_once(path: Path) -> pandas.DataFrame:
    """Several times faster, but one damaged line is the end of it."""
    with open_to_read(path) as file:
        size = file.seek(0, os.SEEK_END)
        file.seek(0)
        content = file.read(size)
    table = pyarrow.json.read_json(pyarrow.BufferReader(memoryview(content)[: content.rfind(b"\n") + 1]))
    kinds = table["event"].to_pandas()
    table = table.filter(kinds.isin(["start", "step"]).to_numpy())
    if not pyarrow.types.is_integer(table["step"].type):
        raise KeyError("step")
    # pandas would make an array of each list.
    nested = [name for name in table.column_names if pyarrow.types.is_nested(table[name].type)]
    return table.drop_columns(nested).to_pandas().assign(**{name: table[name].to_pylist() for name in nested})


def _read_line_by_line(path: Path) -> pandas.DataFrame:
    events = [event for event in EventReader(path).read() if event["event"] in ("start", "step")]
    return pandas.DataFrame([event | {"step": step_of(event)} for event in events] or {"event": [], "step": []})


def _still_stands(events: pandas.DataFrame) -> numpy.ndarray:
    """A step stands unless a later start goes back to before it."""
    step, is_start = events["step"].astype(float).to_numpy(), (events["event"] == "start").to_numpy()
    gone_back_to = numpy.where(is_start, numpy.nan_to_num(step), numpy.inf)
    return ~is_start & (step <= numpy.minimum.accumulate(gone_back_to[::-1])[::-1])
