"""From Arrow's batches to the records that a JSON file would give."""

import json
from collections.abc import Callable, Iterable
from itertools import count
from typing import Any

from datasets import Features

from .files import Records


def value_restorer(kind: Any) -> Callable[[Any], Any] | None:
    """A function that undoes what Arrow did to values of this type, or None if it left them as they were.

    Arrow gives each object the fields of all the others, filled with null, or else keeps the object as JSON text.
    """
    if getattr(kind, "extension_name", "") == "arrow.json":
        return json.loads
    if not kind.num_fields:
        return None
    if hasattr(kind, "key_type"):  # A map arrives as a list of pairs.
        return dict
    if hasattr(kind, "value_type"):
        inner = value_restorer(kind.value_type)
        return inner and (lambda items: [item if item is None else inner(item) for item in items])
    fields = {field.name: value_restorer(field.type) or (lambda item: item) for field in kind}
    return lambda struct: {name: fields[name](item) for name, item in struct.items() if item is not None}


def read_batches(name: str, batches: Iterable[Any], features: Features | None) -> Records:
    """Class numbers become the names that `datasets` keeps beside their column."""
    classes = {key: dict(enumerate(kind.names)) for key, kind in (features or {}).items() if hasattr(kind, "names")}
    rows = count(1)
    for batch in batches:
        restorers = {field.name: restore for field in batch.schema if (restore := value_restorer(field.type))}
        for record in batch.to_pylist():
            for key, restore in restorers.items():
                record[key] = None if record[key] is None else restore(record[key])
            for key, names in classes.items():
                record[key] = names.get(record[key], -1)
            yield f"{name}, row {next(rows)}", record
