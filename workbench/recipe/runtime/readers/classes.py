"""The names that `datasets` keeps beside a column of class numbers."""

from collections.abc import Iterable
from typing import Any

from datasets import Features

from .files import Records


def name_classes(name: str, records: Iterable[dict[str, Any]], features: Features | None) -> Records:
    classes = {key: dict(enumerate(kind.names)) for key, kind in (features or {}).items() if hasattr(kind, "names")}
    for row, record in enumerate(records, 1):
        yield f"{name}, row {row}", record | {key: names.get(record[key], -1) for key, names in classes.items()}
