"""The types that describe one split: where its data is, and how to read it."""

import math
from dataclasses import dataclass, field
from typing import Any, Literal

from . import limits

Role = Literal["train", "validation", "test", "inputs"]
TABLE_READERS = ("csv", "csv_lines", "xlsx")
Keys = tuple[str | int, ...]  # The path to a value inside a nested record.


def is_empty(value: Any) -> bool:
    if isinstance(value, str):
        return value.strip() in ("", "[]")
    return value is None or value in ([], {}) or (isinstance(value, float) and math.isnan(value))


@dataclass(frozen=True)
class Found:
    """Where a split's data is. If the dialect already has a `reader`, there is no format left to detect."""

    location: str | list[str]
    dialect: dict[str, Any] = field(default_factory=dict)
    files: list[str] = field(default_factory=list)
    fingerprint: str = ""  # Changes whenever the data changes.
    validation: str | None = None  # The location of a validation split that was found next to this one.
    is_streamed: bool = False  # Whether the dataset is too large to download.
    warnings: list[str] = field(default_factory=list)


@dataclass(frozen=True)
class Sniffed:
    """What format detection found out about a split's files."""

    dialect: dict[str, Any]
    header: list[str] = field(default_factory=list)  # A table's column names as they were written.
    warnings: list[str] = field(default_factory=list)
    # The sheets or fields beside the one that is read, each with whether it may be meant for training.
    unread: dict[str, bool] = field(default_factory=dict)


@dataclass
class Survey:
    """What one pass over a split's rows showed."""

    sample: list[dict[str, Any]] = field(default_factory=list)
    places: list[str] = field(default_factory=list)  # Those of the sampled rows.
    leaves: dict[Keys, None] = field(default_factory=dict)  # Every path that ends in a value, in order.
    filled: dict[Keys, str] = field(default_factory=dict)  # Where each is first not empty.
    longer_lists: dict[Keys, str] = field(default_factory=dict)  # Where each list first has several items.


@dataclass(frozen=True, eq=False)
class Source:
    """A split that is ready to be read. Sources are cached, and a change to the files gives a new one."""

    found: Found
    dialect: dict[str, Any]
    limit: int | None
    columns: dict[str, Keys]
    repeated: set[str]  # The lower-cased names that occur more than once in the header.
    survey: Survey
    classes: dict[str, list[str]]  # The class names of each `ClassLabel` column.
    warnings: list[str]
    unread: dict[str, bool]
    list_classes: dict[str, list[str]]  # The class names of each column that holds lists of `ClassLabel`.

    @property
    def sample(self) -> list[dict[str, Any]]:
        return self.survey.sample

    @property
    def is_sampled(self) -> bool:
        """Whether only the first rows were surveyed, so that a streamed dataset is not downloaded twice."""
        return bool(self.dialect.get("take", 0) > limits.SAMPLE_ROWS)

    @property
    def name(self) -> str:
        location = self.found.location
        return location if isinstance(location, str) else " with ".join(location)

    @property
    def is_table(self) -> bool:
        return self.dialect["reader"] in TABLE_READERS

    @property
    def is_plain_text(self) -> bool:
        return self.dialect["reader"] in ("lines", "pydoc")

    @property
    def has_word_rows(self) -> bool:
        """Whether the file has a word on each line, which the reader gathers into sentences."""
        return self.dialect["reader"] in ("conll", "csv_words")

    @property
    def is_unnamed(self) -> bool:
        """Whether the data has no column names of its own, so that the reader generates them."""
        return "width" in self.dialect or self.is_plain_text or self.dialect["reader"] == "aligned"
