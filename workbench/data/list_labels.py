"""Settles how a column of label lists or of tags is read: its converter, and the names of its numbers."""

import re
from collections import Counter
from dataclasses import dataclass, field
from typing import Any

from ..errors import UserError
from ..recipe.runtime.readers.files import Dialect
from ..recipe.runtime.readers.lists import split_labels
from ..recipe.runtime.readers.values import as_label
from ..spec import Spec
from .choice import Choice
from .columns import find_column, sample_values
from .label_names import file_beside, given_names, read_names
from .label_sets import find_separator
from .list_scan import scan_lists
from .source import Keys, Source, is_empty
from .unused import listed


@dataclass
class ListReading:
    """`settle` takes from the training data what then holds for every split."""

    spec: Spec
    choice: Choice
    names: list[str] = field(default_factory=list)  # Those of the numbers 0, 1, 2 and so on.
    is_vector: bool = False
    warnings: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)

    @property
    def target(self) -> str:
        return self.choice.target or ""

    @property
    def label_columns(self) -> list[str]:
        return self.choice.label_sets.columns if self.choice.label_sets else []

    def settle(self) -> None:
        source, targets, label_sets = self.choice.source, self.choice.targets, self.choice.label_sets
        given = given_names(self.spec.label_names) if self.spec.label_names else []
        if columns := self.label_columns:
            is_nested = len({keys[:-1] for keys in targets.values()}) == 1 and len(targets[columns[0]]) > 1
            own = [str(targets[name][-1]) for name in columns] if is_nested else columns
            self.names = _one_each(given or own, len(columns))
            if not self.spec.label_columns:
                read = f"{listed('column', columns)} read as labels"
                self.notes.append(f"{source.name}: {read}. If that is wrong, set label_columns.")
            return
        keys = targets[self.target]
        if label_sets and (width := _vector_width(source, keys, label_sets.separator)):
            self.is_vector = True
            self.names = _one_each(given or self._names_beside(width, width) or list(map(str, range(width))), width)
            self.notes.append(f"{source.name}: {self.target!r} is read as a 0 or a 1 for each of {width} labels.")
            return
        if label_sets and label_sets.separator:
            read = f"{self.target!r} is read as labels joined by {label_sets.separator!r}"
            self.notes.append(f"{source.name}: {read}. If that is wrong, set label_separator.")
        elif label_sets:
            self.notes.append(f"{source.name}: {self.target!r} is read as a list of labels.")
        self.names = given or source.list_classes.get(str(keys[0]), [])
        if not self.names and _holds_numbers(source, keys):
            dialect = self.dialect(source, self.choice.inputs, targets)
            labels = scan_lists(source, dialect, self.target, source.limit).targets.labels
            if labels and all(map(str.isdecimal, labels)):
                self.names = self._names_beside(max(map(int, labels)) + 1, None)

    def dialect(self, source: Source, inputs: dict[str, Keys], targets: dict[str, Keys]) -> Dialect:
        """`targets` is empty for a split that is not scored."""
        words = "words" if targets else "words_or_text"
        convert = dict.fromkeys(inputs, words if self.choice.layout == "tags" else "optional")
        keys, options = dict(inputs), dict[str, Any]()
        if targets:
            convert[self.target], keys[self.target], options = self._converter(source, inputs, targets)
        own_keys = {name: list(path) for name, path in keys.items() if path != (name,)}
        parts = {"keys": own_keys, "convert": convert, "options": options and {self.target: options}}
        return source.dialect | {name: part for name, part in parts.items() if part}

    def _converter(
        self, source: Source, inputs: dict[str, Keys], targets: dict[str, Keys]
    ) -> tuple[str, Keys, dict[str, Any]]:
        """The target's converter, keys and options. With no keys, the converter gets the whole record."""
        if self.label_columns:
            columns = {name: list(targets[column]) for name, column in zip(self.names, self.label_columns, strict=True)}
            return "label_columns", (), {"columns": columns}
        keys = targets[self.target]
        # Each split of a dataset numbers its labels by its own list.
        is_settled = self.spec.label_names or self.is_vector
        own = self.names if is_settled else source.list_classes.get(str(keys[0]), self.names)
        names = {"names": own} if own and (self.is_vector or _holds_numbers(source, keys)) else {}
        if self.choice.label_sets is None:
            return "tags", (), {"words": list(next(iter(inputs.values()))), "tags": list(keys)} | names
        separator = self.choice.label_sets.separator or self._own_separator(source)
        if self.is_vector:
            return "label_vector", keys, {"separator": separator} | names
        return "label_set", keys, ({"separator": separator} if separator else {}) | names

    def _own_separator(self, source: Source) -> str:
        """A split may join the labels that the training data lists, unless the separator is a part of their names."""
        train = self.choice.source
        if source is train or not find_column(source, self.target):
            return ""
        separator = find_separator(source, self.target, self.spec)
        lists = sampled_labels(train, self.choice.targets[self.target], "")
        is_in_names = any(separator in label for labels in [self.names, *lists] for label in labels)
        return "" if is_in_names else separator

    def _names_beside(self, least: int, most: int | None) -> list[str]:
        if not (file := file_beside(self.choice.source)):
            return []
        try:
            names = read_names(file)
        except UserError as error:
            self.warnings.append(f"The labels keep their numbers. {error}")
            return []
        if not least <= len(names) <= (most or len(names)):
            self.warnings.append(
                f"{file} is not used, because it has {len(names)} names, and the labels are counted from 0 to "
                f"{least - 1}. To name them, set label_names."
            )
            return []
        self.notes.append(
            f"The labels are named by {file}, so that 0 is {names[0]!r} and {len(names) - 1} is {names[-1]!r}. "
            "If that is wrong, set label_names."
        )
        return names


def sampled_labels(source: Source, keys: Keys, separator: str) -> list[list[str]]:
    try:
        return [list(map(as_label, split_labels(value, separator))) for value in sample_values(source, keys)]
    except ValueError:  # The check of every row names it.
        return []


def _one_each(names: list[str], count: int) -> list[str]:
    if len(names) != count:
        raise UserError(f"label_names has {len(names)} names, but there are {count} labels. Give one for each.")
    return names


def _holds_numbers(source: Source, keys: Keys) -> bool:
    return not all(re.search(r"[^\W\d]", str(value)) for value in sample_values(source, keys) if not is_empty(value))


def _vector_width(source: Source, keys: Keys, separator: str) -> int | None:
    """As a list of label numbers, no row could have 0 or 1 twice, and not every row would have both."""
    rows = [[item.lower() for item in row] for row in sampled_labels(source, keys, separator) if row]
    binary = [row for row in rows if set(row) <= {"0", "1", "true", "false"}]
    if len(binary) * 2 <= len(rows) or sum(len(row) > 1 for row in binary) <= 0.9 * len(binary):
        return None
    return Counter(map(len, binary)).most_common(1)[0][0]
