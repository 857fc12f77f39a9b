"""From Arrow's batches to the records that a JSON file would give."""

from collections.abc import Iterable
from itertools import count
from typing import Any

from datasets import Features

from .files import Records


def without_nulls(value: Any) -> Any:
    """Arrow gives each object the fields of all the others in its column, and fills them with null."""
    if isinstance(value, dict):
        return {key: without_nulls(item) for key, item in value.items() if item is not None}
    return list(map(without_nulls, value)) if isinstance(value, list) else value


def read_batches(name: str, batches: Iterable[Any], features: Features | None) -> Records:
    """Class numbers become the names that `datasets` keeps beside their column."""
    classes = {key: dict(enumerate(kind.names)) for key, kind in (features or {}).items() if hasattr(kind, "names")}
    rows = count(1)
    for batch in batches:
        nested = [field.name for field in batch.schema if field.type.num_fields]
        for record in batch.to_pylist():
            for key in nested:
                record[key] = without_nulls(record[key])
            for key, names in classes.items():
                record[key] = names.get(record[key], -1)
            yield f"{name}, row {next(rows)}", record
