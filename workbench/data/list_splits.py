"""Validates the splits whose rows hold lists: any number of labels for a text, or words with a tag for each."""

import re

from ..errors import UserError
from .choice import Choice
from .columns import find_column, no_such_column, with_whole_lists
from .conll import ENTITY_TAG
from .facts import Split
from .joined_labels import SEPARATORS
from .list_labels import ListReading, sampled_labels
from .list_scan import ListScan, scan_lists
from .matching import match_columns
from .scan import UNLABELLED
from .source import Keys, Role, Source
from .splits import SharedSplitState, add_unseen_labels, check_inputs
from .tags import find_words
from .targets import label_warnings
from .unused import listed

WITHHELD = {UNLABELLED, "-100", "_"}  # What test sets have in place of their labels.


class ListSplits:
    """Checks one split after another, and the training split first."""

    def __init__(self, shared: SharedSplitState, choice: Choice) -> None:
        self.shared, self.choice, self.reading = shared, choice, ListReading(shared.spec, choice)
        self.reading.settle()
        self.target, self.notes = self.reading.target, self.reading.notes
        shared.warnings += self.reading.warnings

    def check(self, source: Source, role: Role) -> Split:
        if role == "train":
            inputs, targets = self.choice.inputs, self.choice.targets
        elif self.choice.layout == "tags":
            inputs, targets = self._match_tags(source := with_whole_lists(source))
        else:
            inputs, targets = self._match_labels(source := with_whole_lists(source, self.target))
        if not targets and role != "test":
            fix = "Validation data needs the labels. Data without them can be a test set."
            raise no_such_column(source, next(iter(self.choice.targets)), fix)
        self.shared.warnings += source.warnings
        self.shared.unused.add(source, role, [*inputs.values(), *targets.values()])
        if role == "test" and (unscored := self._why_unscored(source, inputs, targets)):
            self.shared.warnings.append(unscored)
            targets = {}
        dialect = self.reading.dialect(source, inputs, targets)
        scanned = scan_lists(source, dialect, self.target if targets else None, source.limit)
        check_inputs(self.shared, source, scanned, list(inputs))
        if targets:
            self._check_labelled(source, role, scanned)
        if role == "train":
            self._add_training_labels(source, scanned)
        else:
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
        if not tags and (source.has_word_rows or self.choice.source.has_word_rows):
            others = [column for column in ("tags", "ner_tags", "tag", "labels", "label") if column in source.columns]
            if others and not self.target.startswith("column_"):
                tags = source.columns[others[0]]
                self.notes.append(f"{source.name}: {others[0]!r} is read as {self.target!r}.")
        return {name: source.columns[words]}, {self.target: tags} if tags else {}

    def _why_unscored(self, source: Source, inputs: dict[str, Keys], targets: dict[str, Keys]) -> str | None:
        columns = [sampled_labels(source, keys, " ") for keys in targets.values()]
        if not all(columns):
            return None
        rows = [[label for labels in row for label in labels] for row in zip(*columns, strict=True)]
        is_tags, labels = self.choice.layout == "tags", {label for row in rows for label in row}
        if labels <= WITHHELD:
            return f"{source.name} has no {self.target!r} values to score against, so it gets predictions only."
        words = sampled_labels(source, next(iter(inputs.values())), " ") if is_tags else []
        for index, row in enumerate(rows):
            if UNLABELLED in row or (words and words[index] and not row):
                return (
                    f"{source.survey.places[index]}: the row is unlabelled (empty or -1), so this test set gets "
                    "predictions only. Remove such rows to get scores as well."
                )
        return None

    def _add_training_labels(self, source: Source, scanned: ListScan) -> None:
        shared, counts, places = self.shared, dict(scanned.targets.labels), scanned.targets.label_places
        if len({*counts, *self.reading.label_columns}) < 2 or (len(counts) < 2 and not self.reading.label_columns):
            fix = "Raise max_rows, or shuffle the file" if source.limit else "Set target to another column"
            raise UserError(f"{source.name}: {self.target!r} has only the label {next(iter(counts))!r}. {fix}.")
        if self.reading.names and (unnamed := [label for label in counts if label not in self.reading.names]):
            raise UserError(f"{places[unnamed[0]]}: the label {unnamed[0]!r} is not among label_names. Add it there.")
        shared.labels, shared.class_order = dict.fromkeys(self.reading.names, 0) | counts, self.reading.names
        shared.warnings += label_warnings(scanned, counts)
        if absent := [name for name in self.reading.names if name not in counts]:
            shared.warnings.append(f"{source.name}: {listed('label', absent)} in no row, and cannot be learned.")
        if self.choice.layout == "tags" and all(map(str.isdecimal, counts)):
            shared.warnings.append(
                f"{source.name}: the tags are numbers, so entities cannot be scored. Set label_names to their names "
                "in order, such as O, B-PER and I-PER."
            )
        shared.warnings += (
            _tag_warnings(scanned) if self.choice.layout == "tags" else _label_set_warnings(source, scanned)
        )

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
        if list(places) == ["O"] and role != "train":
            self.shared.warnings.append(f"{source.name}: every tag is O, so its scores for entities mean nothing.")
        blank = scanned.blank_cells
        if blank and self.reading.label_columns:
            self.shared.warnings.append(f"{blank}: a label's column is empty, which is read as 0.")
        elif blank and self.choice.layout == "label_sets":
            self.shared.warnings.append(
                f"{blank}: {self.target!r} is empty, which is read as having none of the labels. "
                "If such rows are unlabelled, remove them."
            )


def _tag_warnings(scanned: ListScan) -> list[str]:
    """A title above the words, or a zero for an O, shows as a tag outside the scheme of the others."""
    places = scanned.targets.label_places
    odd = [tag for tag in places if tag != "O" and not ENTITY_TAG.fullmatch(tag)]
    is_scheme = "O" in places and len(odd) * 2 < len(places) - 1
    return [
        f"{places[tag]}: the tag {tag!r} has no prefix such as B-, as the others do." for tag in odd[:5] if is_scheme
    ]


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
