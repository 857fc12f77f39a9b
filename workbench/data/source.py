"""One split's data, from where it lies to how it is read."""

from dataclasses import dataclass, field
from typing import Any, Literal

Role = Literal["train", "validation", "test", "inputs"]
TABLE_READERS = ("csv", "csv_lines", "xlsx")
Keys = tuple[str | int, ...]  # The way to a value inside a record.


@dataclass(frozen=True)
class Found:
    """Where a split lies. A `reader` in the dialect means that nothing is left to sniff."""

    location: str | list[str]
    dialect: dict[str, Any] = field(default_factory=dict)
    files: list[str] = field(default_factory=list)
    stamp: str = ""  # Changes when the data does.
    validation: str | None = None  # The location of a validation split that lies beside this one.
    huge: bool = False
    warnings: list[str] = field(default_factory=list)


@dataclass(frozen=True)
class Sniffed:
    dialect: dict[str, Any]
    header: list[str] = field(default_factory=list)  # A table's column names as they were written.
    warnings: list[str] = field(default_factory=list)


@dataclass(frozen=True, eq=False)
class Source:
    """A split that can be read. Sources are cached, so one source stands for one state of its files."""

    found: Found
    dialect: dict[str, Any]
    limit: int | None
    columns: dict[str, Keys]
    repeated: set[str]  # Names, in lower case, that the header has more than once.
    sample: list[dict[str, Any]]
    classes: dict[str, list[str]]  # By column, where the data names its own classes.
    warnings: list[str]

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
    def is_unnamed(self) -> bool:
        """Whether the columns' names are ours and not the user's."""
        return "width" in self.dialect or self.is_plain_text or self.dialect["reader"] == "aligned"
