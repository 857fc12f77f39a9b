"""Asks the helper about a spec's model and data, and remembers the answer until either changes."""

import glob
import os
from collections.abc import Iterator
from functools import lru_cache
from pathlib import Path
from typing import Any

from ...data.facts import NAMES_FILES
from ...models.adapter_folder import is_adapter
from ...spec import PATH_KEYS, Spec, group_of
from . import helper
from .facts import JobFacts

RELEVANT_KEYS = {key for key in Spec.model_fields if group_of(key) in ("Model", "Data", "Reading files")} | {
    "tuning",
    "lora_rank",
    "lora_targets",
    "lora_variant",
    "logger",
}


class _FailedError(Exception):
    """Carries facts with an error past the cache: the network or the user may have fixed it by next time."""


def look_up(spec: Spec) -> JobFacts:
    keys = set(RELEVANT_KEYS)
    if isinstance(spec.train, str) and not Path(spec.train).is_absolute() and not spec.train.startswith("sample:"):
        keys |= {"max_steps", "batch_size"}  # They say how much of a streamed dataset is read.
    if is_adapter(spec.model):
        keys |= {"lora_alpha", "lora_dropout", "merge"}  # They are compared with the adapter's own.
    try:
        return _look_up(spec.model_dump_json(include=keys), Path.cwd(), input_stamps(spec))
    except _FailedError as failure:
        return failure.args[0]


def forget() -> None:
    _look_up.cache_clear()


@lru_cache(maxsize=64)
def _look_up(values: str, folder: Path, stamps: tuple[Any, ...]) -> JobFacts:
    facts = helper.call(f"{__package__}.inspection:inspect", values)
    if any(problem.severity == "error" and not problem.only_here for problem in facts.problems):
        raise _FailedError(facts)
    return facts


def input_stamps(spec: Spec) -> tuple[tuple[str, int, int], ...]:
    """They change whenever a local file that the job reads does."""
    named = [getattr(spec, key) for key in sorted(PATH_KEYS - {"nvme_path"})]
    beside = [str(Path(spec.train).parent / name) for name in NAMES_FILES] if isinstance(spec.train, str) else []
    names_file = map(os.path.expanduser, spec.label_names if len(spec.label_names) == 1 else [])
    return tuple(file_stamps([named, *beside, *names_file]))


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
