"""What is known about a job's data after it has been validated. This module imports no large library."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ..spec import TaskName
from ..tasks.task import Layout

NAMES_FILES = ("labels.txt", "label.txt", "label_names.txt", "classes.txt", "tags.txt")  # They name numbered labels.
SAMPLES = Path(__file__).parents[1] / "samples"


def sample_files() -> dict[str, Path]:
    """By location. sample:pydoc has no file."""
    return {f"sample:{file.stem}": file for file in sorted(SAMPLES.iterdir()) if file.suffix != ".md"}


@dataclass(frozen=True)
class Split:
    location: str | list[str]  # Local paths are absolute.
    dialect: dict[str, Any]  # Options for the script's `read_rows`. The value of "reader" is a key of its READERS.
    rows: int | None  # None for a streamed dataset.


@dataclass(frozen=True)
class DataFacts:
    task: TaskName
    layout: Layout
    text: list[str]
    target: str | None
    train: Split
    validation: Split | None
    tests: dict[str, Split]
    columns: list[str]  # Every column of the training data. Nested columns have dotted names.
    first_rows: list[dict[str, str]]  # A preview of those columns, with long values shortened.
    label_counts: dict[str, int]  # In the order of the model's outputs. It counts rows, or words for tags.
    warnings: list[str]
    notes: list[str] = field(default_factory=list)
    rejected: str | None = None  # The column with the worse answers, for a task that takes pairs.
    label_columns: list[str] = field(default_factory=list)  # Those of 0 and 1, which the rows hold as `target`.
    templated: bool = False  # Whether the rows go through a chat template.
    # For each of system, history, tools and reasoning that the training data has beside its turns, the column's name.
    context: dict[str, str] = field(default_factory=dict)
