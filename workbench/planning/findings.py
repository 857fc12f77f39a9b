"""What the helper finds out about a spec's model and data, remembered until either changes."""

import glob
import os
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import lru_cache
from pathlib import Path
from typing import Any

from ..data.facts import DataFacts
from ..models.facts import ModelFacts
from ..script.job import Job
from ..spec import PATH_KEYS, Spec, group_of
from . import helper
from .result import Problem, TokenFacts

RELEVANT_KEYS = {key for key in Spec.model_fields if group_of(key) in ("Model", "Data", "Reading files")} | {
    "tuning",
    "lora_rank",
    "logger",
}


@dataclass
class Findings:
    """A part that an error kept from being found is None."""

    settled: dict[str, Any] = field(default_factory=dict)  # Spec keys whose `auto` the model and the data decide.
    config_changes: dict[str, Any] = field(default_factory=dict)
    problems: list[Problem] = field(default_factory=list)
    model: ModelFacts | None = None
    data: DataFacts | None = None
    tokens: TokenFacts | None = None
    job: Job | None = None  # What the model was built for. Its data is a stand-in where the user's could not be read.


class _FailedError(Exception):
    """Carries findings with an error past the cache: the network or the user may have mended it by next time."""


def find(spec: Spec) -> Findings:
    keys = set(RELEVANT_KEYS)
    if isinstance(spec.train, str) and not Path(spec.train).is_absolute() and not spec.train.startswith("sample:"):
        keys |= {"max_steps", "batch_size"}  # They say how much of a streamed data set is read.
    stamps = tuple(file_stamps([getattr(spec, key) for key in sorted(PATH_KEYS - {"nvme_path"})]))
    try:
        return _find(spec.model_dump_json(include=keys), Path.cwd(), stamps)
    except _FailedError as failure:
        return failure.args[0]


def forget() -> None:
    _find.cache_clear()


@lru_cache(maxsize=64)
def _find(values: str, folder: Path, stamps: tuple[Any, ...]) -> Findings:
    findings = helper.call(f"{__package__}.inspection:inspect", values)
    if any(problem.severity == "error" and not problem.only_here for problem in findings.problems):
        raise _FailedError(findings)
    return findings


def file_stamps(value: Any) -> Iterator[tuple[str, int, int]]:
    if isinstance(value, list | dict):
        for item in value.values() if isinstance(value, dict) else value:
            yield from file_stamps(item)
    elif isinstance(value, str) and "\0" not in value:
        patterns = [glob.escape(value), value, glob.escape(value) + "/**"]
        for name in sorted({name for pattern in patterns for name in glob.glob(pattern, recursive=True)}):  # noqa: PTH207
            if os.path.isfile(name):  # noqa: PTH113
                status = Path(name).stat()
                yield name, status.st_size, status.st_mtime_ns
