"""What the Runs tab shows: a table of runs, and the curves of the selected ones."""

import os
from collections import Counter
from pathlib import Path
from typing import Any

from ..runs.analysis.comparison import Comparison, setting_text
from ..runs.analysis.summary import Summary, figure, number_text, summarize
from ..runs.store.events import EventReader
from ..runs.store.folder import EVENTS, run_folders
from ..runs.sweeps.sweep import tally
from ..spec import Spec
from . import form
from .curves import Curves
from .labels import choices, metric_title, metric_words, title

OVERLAY_POINTS = 600


class RunList:
    """Caches the summary of a run that has ended until its files change."""

    def __init__(self) -> None:
        self._known: dict[Path, tuple[object, Summary]] = {}

    def read(self) -> list[Summary]:
        """Newest first."""
        found = {}
        for folder in run_folders():
            stamp = _stamp(folder)
            known_stamp, summary = self._known.get(folder, (None, None))
            found[folder] = (
                stamp,
                summary if summary and known_stamp == stamp and _has_ended(summary) else summarize(folder),
            )
        self._known = found
        return sorted((summary for _, summary in found.values()), key=lambda summary: summary.created, reverse=True)


def _has_ended(summary: Summary) -> bool:
    return summary.state.status in ("finished", "stopped", "failed")


def _stamp(folder: Path) -> object:
    try:
        return folder.stat().st_mtime_ns, os.stat(f"{folder}/{EVENTS}").st_size  # noqa: PTH116 - twice as fast
    except OSError:
        return object()


def table_view(runs: list[Summary], sweep: str) -> dict[str, Any]:
    """The table of one sweep, or of all runs. Each cell is a pair of its text and the value to sort by."""
    sweeps = list(dict.fromkeys(run.sweep for run in runs if run.sweep))
    sweep = sweep if sweep in sweeps else ""
    shown = [run for run in reversed(runs) if run.sweep == sweep] if sweep else runs
    compared = Comparison.of(shown)
    settings = {key: _setting_cells(key, values) for key, values in compared.settings.items()}
    scores = sorted(compared.metrics, key=lambda name: name == "loss")  # The training loss is no score.
    columns: list[tuple[str, str, list[Any]]] = [
        *((_metric_heading(name), "metric", [(figure(v), v) for v in compared.metrics[name]]) for name in scores),
        # Unrelated runs differ in dozens of settings, so those that tell the most runs apart come first.
        *(
            (_setting_heading(key), "setting", settings[key])
            for key in sorted(settings, key=lambda key: _most_common_count(settings[key]))
        ),
        ("Steps done", "steps", [(run.steps, run.step) for run in shown]),
        ("Started", "date", [(run.started, run.created) for run in shown]),
    ]
    rows = [
        {
            "name": run.folder.name,
            "folder": str(run.folder),
            "status": run.state.status,
            "active": run.state.active,
            "has_spec": run.settings is not None,
            "cells": cells,
        }
        for run, *cells in zip(shown, *(cells for _, _, cells in columns), strict=True)
    ]
    return {
        "sweep": sweep,
        "sweeps": sweeps,
        "tally": tally(run.state.status for run in shown),
        "columns": [{"title": heading, "kind": kind} for heading, kind, _ in columns],
        "rows": rows,
    }


def _metric_heading(name: str) -> str:
    """`name` is a split and a metric, or the training loss."""
    split, _, metric = name.rpartition(" ")
    if split in ("", "validation", "test"):
        return f"{split.capitalize() or 'Training'} {metric_words(metric)}"
    return f"{metric_title(metric)} on {split}"


def _setting_heading(dotted: str) -> str:
    key, _, entry = dotted.partition(".")
    return f"{title(key)}: {entry}" if entry else title(key)


def _setting_cells(key: str, values: list[Any]) -> list[tuple[str, Any]]:
    """If one number of a column needs an exponent, all get one."""
    has_exponent = any(isinstance(value, float) and "e" in number_text(value) for value in values)
    return [
        (number_text(value, has_exponent) if isinstance(value, float) else _setting_text(key, value), value)
        for value in values
    ]


def _setting_text(key: str, value: Any) -> str:
    if key in Spec.model_fields and value is not None and (choices(key) or isinstance(value, list)):
        return form.label(key, value)
    if isinstance(value, str) and value.startswith("/"):
        return form.typed_path(value)
    return f"{value:,}" if type(value) is int and key != "seed" else setting_text(value)


def _most_common_count(cells: list[tuple[str, Any]]) -> int:
    return max(Counter(text for text, _ in cells).values())


class Overlay:
    def __init__(self) -> None:
        self._followed: dict[Path, tuple[EventReader, Curves]] = {}

    def view(self, picked: list[Path]) -> list[dict[str, Any]]:
        self._followed = {
            folder: self._followed.get(folder) or (EventReader(folder / EVENTS, skim=True), Curves(OVERLAY_POINTS))
            for folder in picked
        }
        for reader, curves in self._followed.values():
            for event in reader.read():
                curves.add(event)
        return [
            {
                "name": folder.name,
                "folder": str(folder),
                "loss": curves.loss.trace(),
                "validation": {name: curve.trace() for name, curve in curves.validation.items()},
                "metrics": {name: metric_words(name) for name in curves.validation},
            }
            for folder, (_, curves) in self._followed.items()
        ]
