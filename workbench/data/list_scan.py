"""Validates every row of a split whose rows hold lists, by converting it just as the script will."""

import json
from collections import Counter
from dataclasses import dataclass, field
from functools import lru_cache
from itertools import islice

from ..errors import UserError
from ..recipe.runtime.readers.files import Dialect
from ..recipe.runtime.readers.rows import convert_record
from ..recipe.runtime.readers.values import follow_keys
from . import limits
from .places import Places
from .records import read_records
from .scan import Scan
from .source import Source, is_empty


@dataclass
class ListScan(Scan):
    """Its `targets.labels` counts the rows for each label, or the words for each tag."""

    sizes: Counter[int] = field(default_factory=Counter)  # How many rows have each number of labels.
    blank_cells: Places = field(default_factory=Places)  # Rows with nothing at all in a column of labels.


def scan_lists(source: Source, dialect: Dialect, target: str | None, limit: int | None) -> ListScan:
    return _scan(source, json.dumps(dialect), target, limit)


@lru_cache(maxsize=32)
def _scan(source: Source, dialect_json: str, target: str | None, limit: int | None) -> ListScan:
    result, dialect = ListScan(), json.loads(dialect_json)
    options, labels = dialect.get("options", {}).get(target, {}), result.targets.labels
    places = result.targets.label_places
    own_keys = options.get("tags") or dialect.get("keys", {}).get(target, [target])
    cells = list(options.get("columns", {}).values()) or [own_keys]
    is_json = "words" in next(iter(dialect["convert"].values()))
    for place, record in islice(read_records(source.found, source.dialect), limit):
        try:
            row = convert_record(place, record, dialect)
            "".join(row.values()).encode()
        except UnicodeError:
            raise UserError(f"{place}: the row contains an unpaired Unicode surrogate. Fix that row.") from None
        except ValueError as error:
            fix = ", or set label_names" * ("has no name" in str(error)) + ", or set label_columns" * (
                "columns" in options
            )
            raise UserError(f"{error}. Fix that row{fix}.") from None
        if sum(map(len, row.values())) > limits.ROW_CHARACTERS:
            raise limits.row_too_long(place)
        if target:
            own = json.loads(row.pop(target))
            labels.update(own)
            result.sizes[len(own)] += 1
            if len(labels) > len(places):
                places |= {name: place for name in own if name not in places}
                _check_size(place, target, own, len(labels))
            if any(is_empty(value := follow_keys(record, keys)) and value not in ([], "[]") for keys in cells):
                result.blank_cells.add(place)
        if not any(("".join(json.loads(text)) if is_json else text).strip() for text in row.values()):
            result.blank.add(place)
        result.rows += 1
    return result


def _check_size(place: str, target: str, own: list[str], count: int) -> None:
    if count > limits.CLASSES or max(map(len, own)) > limits.LABEL_CHARACTERS:
        raise UserError(
            f"{place}: {target!r} has more than {limits.CLASSES:,} labels, or one longer than "
            f"{limits.LABEL_CHARACTERS} characters. Set target to another column, or set label_separator."
        )
