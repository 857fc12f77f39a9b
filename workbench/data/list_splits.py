"""Validates the splits whose rows hold lists: any number of labels for a text, or words with a tag for each."""

import json
import re
from collections import Counter
from dataclasses import dataclass, field
from functools import lru_cache
from itertools import islice
from typing import Any

from ..errors import UserError
from ..recipe.runtime.readers.files import Dialect
from ..recipe.runtime.readers.lists import split_labels
from ..recipe.runtime.readers.rows import convert_record
from ..recipe.runtime.readers.values import as_label, follow_keys
from . import limits
from .choice import Choice
from .columns import find_column, no_such_column, sample_values, with_whole_lists
from .facts import Split
from .joined_labels import SEPARATORS
from .label_names import file_beside, given_names, read_names
from .label_sets import find_separator
from .matching import match_columns
from .records import read_records
from .scan import Places, Scan
from .source import Keys, Role, Source, is_empty
from .splits import SharedSplitState, add_unseen_labels, check_inputs
from .tags import find_words
from .targets import label_warnings
from .unused import listed

UNLABELLED_MARKS = {"-1", "-100", "_"}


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
    cells = list(options.get("columns", {}).values()) or [options.get("tags") or dialect["keys"].get(target, [target])]
    is_json = "words" in next(iter(dialect["convert"].values()))
    for place, record in islice(read_records(source.found, source.dialect), limit):
        try:
            row = convert_record(place, record, dialect)
            "".join(row.values()).encode()
        except UnicodeError:
            raise UserError(f"{place}: the row contains an unpaired Unicode surrogate. Fix that row.") from None
        except ValueError as error:
            raise UserError(f"{error}. Fix that row, or change the setting that reads it so.") from None
        if sum(map(len, row.values())) > limits.ROW_CHARACTERS:
            raise limits.row_too_long(place)
        if target:
            own = json.loads(row.pop(target))
            labels.update(own)
            result.sizes[len(own)] += 1
            if len(labels) > len(result.targets.label_places):
                result.targets.label_places = dict.fromkeys(own, place) | result.targets.label_places
                _check_size(place, target, own, len(labels))
            if any(is_empty(value := follow_keys(record, keys)) and value not in ([], "[]") for keys in cells):
                result.blank_cells.add(place)
        if not any(json.loads(text) if is_json else text.strip() for text in row.values()):
            result.blank.add(place)
        result.rows += 1
    return result


def _check_size(place: str, target: str, own: list[str], count: int) -> None:
    if count > limits.CLASSES or max(map(len, own)) > limits.LABEL_CHARACTERS:
        raise UserError(
            f"{place}: {target!r} has more than {limits.CLASSES:,} labels, or one longer than "
            f"{limits.LABEL_CHARACTERS} characters. Set target to another column, or set label_separator."
        )


@dataclass
class ListSplits:
    """Checks one split after another. The training split comes first, and settles how the labels are read."""

    shared: SharedSplitState
    choice: Choice
    names: list[str] = field(default_factory=list)  # Those of the numbers 0, 1, 2 and so on.
    is_vector: bool = False
    notes: list[str] = field(default_factory=list)

    @property
    def target(self) -> str:
        return self.choice.target or ""

    @property
    def label_columns(self) -> list[str]:
        return self.choice.label_sets.columns if self.choice.label_sets else []

    def check(self, source: Source, role: Role) -> Split:
        is_tags = self.choice.layout == "tags"
        if role == "train":
            inputs, targets = self.choice.inputs, self.choice.targets
        else:
            source = with_whole_lists(source) if is_tags else with_whole_lists(source, self.target)
            inputs, targets = self._match_tags(source) if is_tags else self._match_labels(source)
        if not targets and role != "test":
            fix = "Validation data needs the labels. Data without them can be a test set."
            raise no_such_column(source, next(iter(self.choice.targets)), fix)
        self.shared.warnings += source.warnings
        self.shared.unused.add(source, role, [*inputs.values(), *targets.values()])
        is_scored = role != "test" or any(_has_labels(source, keys) for keys in targets.values())
        if role == "train":
            self._settle_names(source, inputs, targets)
        dialect = self._dialect(source, role, inputs, targets if is_scored else {})
        scanned = scan_lists(source, dialect, self.target if is_scored else None, source.limit)
        check_inputs(self.shared, source, scanned, list(inputs))
        if not is_scored:
            self.shared.warnings.append(
                f"{source.name} has no {self.target!r} values to score against, so it gets predictions only."
            )
        elif role == "train":
            self._add_training_labels(source, scanned)
        else:
            self._check_labelled(source, role, scanned)
            add_unseen_labels(self.shared, scanned.targets.labels, scanned.targets.label_places)
        return Split(source.found.location, dialect, scanned.rows)

    def _match_labels(self, source: Source) -> tuple[dict[str, Keys], dict[str, Keys]]:
        choice = self.choice
        columns, warnings = match_columns(source, choice.source, choice.inputs, choice.targets, True)
        self.shared.warnings += warnings
        targets = {name: keys for name, keys in columns.items() if name in choice.targets}
        if targets and (missing := [name for name in choice.targets if name not in targets]):
            raise no_such_column(source, missing[0], "Give it a column for each label, as in the training data.")
        return {name: columns[name] for name in choice.inputs}, targets

    def _match_tags(self, source: Source) -> tuple[dict[str, Keys], dict[str, Keys]]:
        name = self.choice.text[0]
        if not (words := find_words(source, name)):
            raise no_such_column(source, name, "Use the same column names as in the training data.")
        tags = find_column(source, self.target)
        # A CoNLL file has no names of its own that could be made to agree.
        if not tags and "conll" in (source.dialect["reader"], self.choice.source.dialect["reader"]):
            others = [column for column in ("tags", "ner_tags", "labels") if column in source.columns]
            if others and not self.target.startswith("column_"):
                tags = source.columns[others[0]]
                self.notes.append(f"{source.name}: {others[0]!r} is read as {self.target!r}.")
        return {name: source.columns[words]}, {self.target: tags} if tags else {}

    def _dialect(self, source: Source, role: Role, inputs: dict[str, Keys], targets: dict[str, Keys]) -> Dialect:
        is_tags = self.choice.layout == "tags"
        convert = dict.fromkeys(inputs, "optional" if not is_tags else "words" if targets else "words_or_text")
        keys, options = dict(inputs), dict[str, Any]()
        if targets:
            convert[self.target], keys[self.target], options = self._converter(source, role, inputs, targets)
        own_keys = {name: list(path) for name, path in keys.items() if path != (name,)}
        options = {"options": {self.target: options}} if options else {}
        return source.dialect | {"keys": own_keys, "convert": convert} | options

    def _converter(
        self, source: Source, role: Role, inputs: dict[str, Keys], targets: dict[str, Keys]
    ) -> tuple[str, Keys, dict[str, Any]]:
        """The target's converter, keys and options. With no keys, the converter gets the whole record."""
        if self.label_columns:
            columns = {name: list(targets[column]) for name, column in zip(self.names, self.label_columns, strict=True)}
            return "label_columns", (), {"columns": columns}
        keys = targets[self.target]
        # Each split of a dataset numbers its labels by its own list.
        own = self.names if self.shared.spec.label_names else source.list_classes.get(str(keys[0]), self.names)
        names = {"names": own} if own and (self.is_vector or _holds_numbers(source, keys)) else {}
        if self.choice.label_sets is None:
            return "tags", (), {"words": list(next(iter(inputs.values()))), "tags": list(keys)} | names
        separator = self.choice.label_sets.separator
        if role != "train" and not separator and find_column(source, self.target):
            found = find_separator(source, self.target, self.shared.spec)
            separator = "" if any(found in label for label in self.shared.labels) else found
        if self.is_vector:
            return "label_vector", keys, {"separator": separator} | names
        return "label_set", keys, ({"separator": separator} if separator else {}) | names

    def _settle_names(self, source: Source, inputs: dict[str, Keys], targets: dict[str, Keys]) -> None:
        given = given_names(self.shared.spec.label_names) if self.shared.spec.label_names else []
        if columns := self.label_columns:
            is_nested = len({keys[:-1] for keys in targets.values()}) == 1 and len(targets[columns[0]]) > 1
            self.names = [str(targets[name][-1]) for name in columns] if is_nested else columns
            self.names = self._one_each(given, len(columns)) or self.names
            self.notes.append(
                f"{source.name}: {listed('column', columns)} read as labels. If that is wrong, set label_columns."
            )
            return
        keys, label_sets = targets[self.target], self.choice.label_sets
        own = given or source.list_classes.get(str(keys[0]), [])
        if label_sets and (width := _vector_width(source, keys, label_sets.separator)):
            self.is_vector = True
            own = given or self._names_beside(source, width, width) or list(map(str, range(width)))
            self.names = self._one_each(own, width)
            self.notes.append(f"{source.name}: {self.target!r} is read as a 0 or a 1 for each of {width} labels.")
            return
        if label_sets:
            how = f"labels joined by {label_sets.separator!r}" if label_sets.separator else "a list of labels"
            fix = " If that is wrong, set label_separator." * bool(label_sets.separator)
            self.notes.append(f"{source.name}: {self.target!r} is read as {how}.{fix}")
        if not own and _holds_numbers(source, keys):
            dialect = self._dialect(source, "train", inputs, targets)
            labels = scan_lists(source, dialect, self.target, source.limit).targets.labels
            if all(map(str.isdecimal, labels)):
                own = self._names_beside(source, max(map(int, labels), default=0) + 1, None)
        self.names = own

    def _one_each(self, names: list[str], count: int) -> list[str]:
        if names and len(names) != count:
            raise UserError(f"label_names has {len(names)} names, but there are {count} labels. Give one for each.")
        return names

    def _names_beside(self, source: Source, least: int, most: int | None) -> list[str]:
        if not (file := file_beside(source)):
            return []
        try:
            names = read_names(file)
        except UserError as error:
            self.shared.warnings.append(f"The labels keep their numbers. {error}")
            return []
        if not least <= len(names) <= (most or len(names)):
            self.shared.warnings.append(
                f"{file} is not used, because it has {len(names)} names, and the labels are counted from 0 to "
                f"{least - 1}. To name them, set label_names."
            )
            return []
        self.notes.append(
            f"The labels are named by {file}, so that 0 is {names[0]!r} and {len(names) - 1} is {names[-1]!r}. "
            "If that is wrong, set label_names."
        )
        return names

    def _add_training_labels(self, source: Source, scanned: ListScan) -> None:
        shared, counts, places = self.shared, dict(scanned.targets.labels), scanned.targets.label_places
        self._check_labelled(source, "train", scanned)
        if len({*counts, *self.label_columns}) < 2 or (len(counts) < 2 and not self.label_columns):
            fix = "Raise max_rows, or shuffle the file" if source.limit else "Set target to another column"
            raise UserError(f"{source.name}: {self.target!r} has only the label {next(iter(counts))!r}. {fix}.")
        if self.names and (unnamed := [label for label in counts if label not in self.names]):
            raise UserError(f"{places[unnamed[0]]}: the label {unnamed[0]!r} is not among label_names. Add it there.")
        shared.labels, shared.class_order = dict.fromkeys(self.names, 0) | counts, self.names
        shared.warnings += label_warnings(scanned, counts)
        if absent := [name for name in self.names if name not in counts]:
            shared.warnings.append(f"{source.name}: {listed('label', absent)} in no row, and cannot be learned.")
        if self.choice.layout == "tags" and all(map(str.isdecimal, counts)):
            shared.warnings.append(
                f"{source.name}: the tags are numbers, so entities cannot be scored. Set label_names to their names "
                "in order, such as O, B-PER and I-PER."
            )
        if self.choice.layout == "label_sets":
            shared.warnings += _label_set_warnings(source, scanned)

    def _check_labelled(self, source: Source, role: Role, scanned: ListScan) -> None:
        places = scanned.targets.label_places
        if not places and (role == "train" or scanned.blank_cells.count == scanned.rows):
            fix = "Set target to another column" if role == "train" else "Set validation to labelled data"
            raise UserError(f"{source.name}: no row has a label in {self.target!r}. {fix}.")
        for label, place in places.items():
            if re.fullmatch(r"-\d+", label):
                raise UserError(
                    f"{place}: the label {label} usually means unlabelled. Fill it in, or remove such rows."
                )
            if re.fullmatch(r"0\.\d+", label):
                raise UserError(f"{place}: {label} is a share, and not a label. Round such values to 0 or 1.")
        blank = scanned.blank_cells
        if blank and self.label_columns:
            self.shared.warnings.append(f"{blank}: a label's column is empty, which is read as 0.")
        elif blank and self.choice.layout == "label_sets":
            self.shared.warnings.append(
                f"{blank}: {self.target!r} is empty, which is read as having none of the labels. "
                "If such rows are unlabelled, remove them."
            )


def _sampled_items(source: Source, keys: Keys, separator: str) -> list[list[str]]:
    try:
        return [list(map(as_label, split_labels(value, separator))) for value in sample_values(source, keys)]
    except ValueError:  # The check of every row names it.
        return []


def _has_labels(source: Source, keys: Keys) -> bool:
    """Whether a test set's column holds more than blanks, or than the marks that stand in for withheld labels."""
    if not (rows := _sampled_items(source, keys, " ")):
        return True
    return not UNLABELLED_MARKS.issuperset(item for row in rows for item in row)


def _holds_numbers(source: Source, keys: Keys) -> bool:
    return not all(re.search(r"[^\W\d]", str(value)) for value in sample_values(source, keys) if not is_empty(value))


def _vector_width(source: Source, keys: Keys, separator: str) -> int | None:
    """As a list of label numbers, no row could have 0 or 1 twice, and not every row would have both."""
    rows = [[item.lower() for item in row] for row in _sampled_items(source, keys, separator) if row]
    binary = [row for row in rows if set(row) <= {"0", "1", "true", "false"}]
    if len(binary) < 0.9 * len(rows) or sum(len(set(row)) < len(row) or len(row) == 2 for row in binary) <= 0.9 * len(
        binary
    ):
        return None
    return Counter(map(len, binary)).most_common(1)[0][0]


def _label_set_warnings(source: Source, scanned: ListScan) -> list[str]:
    labels, warnings = scanned.targets.labels, []
    if set(scanned.sizes) == {1}:
        warnings.append(
            f"{source.name}: every row has exactly one label. If they exclude each other, classification suits them "
            "better, with the label's name in a single column."
        )
    for label in labels:
        for mark in (*SEPARATORS, " ", "/", "."):
            if mark in label and all(part.strip() in labels for part in label.split(mark)):
                place = scanned.targets.label_places[label]
                warnings.append(f"{place}: {label!r} is trained as one label, though its parts are labels too.")
    return warnings[:5]
