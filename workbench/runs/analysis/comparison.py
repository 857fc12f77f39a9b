"""Several runs side by side: the settings in which they differ, and their metrics."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ...outputs import writing
from ...recipe.runtime.tables import write_csv
from ...spec import Spec
from .summary import Summary, figure, number_text

# Every run of a sweep has a sync_path of its own, so that difference is not worth a column.
NEVER_SHOWN = {"sync_path"}


@dataclass(frozen=True)
class Comparison:
    """Each column has a value for each run, or None where the run has no such setting or metric."""

    runs: list[Summary]
    settings: dict[str, list[Any]]
    metrics: dict[str, list[float | None]]

    @classmethod
    def of(cls, runs: list[Summary]) -> "Comparison":
        names = dict.fromkeys(name for run in runs for name in run.metrics)
        in_order = sorted(names, key=lambda name: (name != "loss", not name.startswith("validation ")))
        return cls(runs, _differing(runs), {name: [run.metrics.get(name) for run in runs] for name in in_order})

    def only(self, folders: list[Path]) -> "Comparison":
        """Those runs, in that order, with every setting that tells them from the others."""
        places = {run.folder: place for place, run in enumerate(self.runs)}
        kept = [places[folder] for folder in folders]
        settings, metrics = (
            {name: [values[place] for place in kept] for name, values in columns.items()}
            for columns in (self.settings, self.metrics)
        )
        return Comparison([self.runs[place] for place in kept], settings, metrics)

    def columns(self) -> dict[str, list[Any]]:
        return {
            "run": [run.folder.name for run in self.runs],
            "status": [run.state.status for run in self.runs],
            "step": [run.step for run in self.runs],
            **self.settings,
            **self.metrics,
        }

    def as_text(self) -> dict[str, list[str]]:
        return {
            "run": [run.folder.name for run in self.runs],
            "status": [run.state.status for run in self.runs],
            **{key: list(map(setting_text, values)) for key, values in self.settings.items()},
            **{name: list(map(figure, values)) for name, values in self.metrics.items()},
        }

    def write_csv(self, path: Path) -> None:
        with writing(path):
            write_csv(path, self.columns())


def setting_text(value: Any) -> str:
    if value is None:
        return "–"
    if isinstance(value, float):
        return number_text(value)
    return value if isinstance(value, str) and value else json.dumps(value, ensure_ascii=False)


def _differing(runs: list[Summary]) -> dict[str, list[Any]]:
    defaults = Spec().model_dump()
    flat = [None if run.settings is None else _flattened(run.settings) for run in runs]
    keys = dict.fromkeys(key for settings in flat for key in settings or {})
    order = list(defaults)
    columns = {}
    for key in sorted(
        (key for key in keys if key.partition(".")[0] in defaults.keys() - NEVER_SHOWN),
        key=lambda key: order.index(key.partition(".")[0]),
    ):
        default = None if defaults.get(key) == {} else defaults.get(key)
        values = [None if settings is None else settings.get(key, default) for settings in flat]
        known = [value for value, settings in zip(values, flat, strict=True) if settings is not None]
        if any(value != known[0] for value in known):
            columns[key] = values
    return columns


def _flattened(settings: dict[str, Any]) -> dict[str, Any]:
    """The entries of a table are compared one by one, under the dotted names that `--set` uses."""
    flat: dict[str, Any] = {}
    for key, value in settings.items():
        flat |= {f"{key}.{name}": item for name, item in value.items()} if isinstance(value, dict) else {key: value}
    return flat
