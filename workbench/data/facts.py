"""What is known of a job's data once it has been sniffed and checked. Importing this is cheap."""

from dataclasses import dataclass
from typing import Any, Literal

from ..spec import Task

# labels: text -> a class. numbers: text -> a number. answers: text -> text. chat: a conversation a row.
# documents: rows of text with no target. stream: plain text files, whose lines run on from one to the next.
Layout = Literal["labels", "numbers", "answers", "chat", "documents", "stream"]


@dataclass(frozen=True)
class Split:
    location: str | list[str]  # Absolute where local.
    dialect: dict[str, Any]  # Plain values for the script's `read_rows`; "reader" is a key of its READERS.
    rows: int | None  # None for a streamed data set.


@dataclass(frozen=True)
class DataFacts:
    task: Task
    layout: Layout
    text: list[str]
    target: str | None
    train: Split
    validation: Split | None
    tests: dict[str, Split]
    columns: list[str]  # All that the training data offers, nested ones dotted.
    first_rows: list[dict[str, str]]  # By those columns, with long values shortened.
    label_counts: dict[str, int]  # In the order of the model's outputs. Empty unless the layout is labels.
    warnings: list[str]
