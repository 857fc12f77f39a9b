"""Validates one split for the job, and builds the dialect that the script reads it with."""

from dataclasses import dataclass, field
from typing import Any

from ..errors import UserError
from ..spec import Spec
from ..tasks.task import Layout
from . import limits
from .columns import no_such_column
from .facts import Split
from .headers import is_numeral
from .names import normalized
from .scan import UNLABELLED, Scan, scan
from .source import Keys, Role, Source
from .targets import check_labels, label_warnings, number_style, ordered

TOTALS = {"total", "totals", "grand total", "sum", "average", "mean"}


@dataclass
class SharedSplitState:
    """What is collected over all the splits. The training split comes first, and the others add any new labels."""

    spec: Spec
    layout: Layout
    target: str | None
    labels: dict[str, int] = field(default_factory=dict)
    class_order: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)

    def label_counts(self) -> dict[str, int]:
        return ordered(self.labels, self.class_order)


def check_split(shared: SharedSplitState, source: Source, role: Role, columns: dict[str, Keys]) -> Split:
    inputs = {name: keys for name, keys in columns.items() if name != shared.target}
    target = columns.get(shared.target) if shared.target else None
    if shared.target and target is None and role != "test":
        raise no_such_column(
            source, shared.target, "Validation data needs the target. Data without it can be a test set."
        )
    # To avoid downloading a streamed dataset twice, only a sample is checked, unless all its targets are needed.
    is_sampled = target is None and source.dialect.get("take", 0) > limits.SAMPLE_ROWS
    limit = limits.SAMPLE_ROWS if is_sampled else source.limit
    scanned = scan(source, tuple(inputs.values()), target, shared.layout == "chat", limit)
    drops = shared.layout == "labels" and _has_unlabelled_rows(shared, source, role, scanned)
    if drops and limit:  # `max_rows` counts the rows that are kept.
        scanned = scan(source, tuple(inputs.values()), target, False, None, limit)
    shared.warnings += source.warnings
    _check_inputs(shared, source, scanned, list(inputs))
    converter = {"chat": "chat", "stream": "line"}.get(shared.layout, "optional" if is_sampled else "text")
    convert = dict.fromkeys(inputs, converter)
    if shared.target and _is_scored(shared, source, role, scanned, target):
        convert[shared.target] = "label" if shared.layout == "labels" else "text"
        if shared.layout == "numbers":
            convert[shared.target] = number_style(scanned, source, shared.target, shared.spec)
        elif shared.layout == "labels":
            _add_labels(shared, source, role, scanned, shared.target, drops)
    split = split_of(source, columns, convert, scanned, None if is_sampled else scanned.rows)
    if drops:
        return Split(split.location, split.dialect | {"drop_unlabelled": shared.target}, scanned.labelled)
    return split


def split_of(
    source: Source, columns: dict[str, Keys], convert: dict[str, str], scanned: Scan, rows: int | None
) -> Split:
    convert = {
        name: "optional" if kind == "text" and columns[name] in scanned.incomplete_columns else kind
        for name, kind in convert.items()
    }
    keys = {name: list(columns[name]) for name in convert if columns[name] != (name,)}
    dialect: dict[str, Any] = source.dialect | ({"keys": keys} if keys else {}) | {"convert": convert}
    return Split(source.found.location, dialect, rows)


def _has_unlabelled_rows(shared: SharedSplitState, source: Source, role: Role, scanned: Scan) -> bool:
    """Whether -1 marks rows to leave out. Among numeric labels it may be a class, and a test set keeps every row."""
    labels = scanned.targets.labels
    if role == "test" or UNLABELLED not in labels:
        return False
    if role == "validation":
        return UNLABELLED not in shared.labels
    if own := _own_classes(source, shared.target or ""):
        return UNLABELLED not in own
    return not any(is_numeral(label) for label in labels if label != UNLABELLED)


def _own_classes(source: Source, target: str) -> list[str]:
    return next((own for name, own in source.classes.items() if normalized(name) == normalized(target)), [])


def _check_inputs(shared: SharedSplitState, source: Source, scanned: Scan, names: list[str]) -> None:
    if scanned.blank.count == scanned.rows:
        raise UserError(f"{source.name}: {' and '.join(names)} is empty in every row. Set text to another column.")
    if scanned.unanswered:
        raise UserError(
            f"{scanned.unanswered}: the conversation has no assistant message, so there is no answer to train on. "
            "Add one, or remove the row."
        )
    if shared.layout == "stream" and scanned.incomplete_columns:
        raise UserError(f"{scanned.blank}: there is no text. Remove such rows.")
    cells = [normalized(str(value)).rstrip(":") for value in scanned.last_record.values() if value != ""]
    has_own_label = scanned.last_place in scanned.targets.label_places.values()
    is_sum = shared.layout == "numbers" or (shared.layout == "labels" and has_own_label)
    if is_sum and source.is_table and cells and cells[0] in TOTALS:
        raise UserError(f"{scanned.last_place} looks like a row of totals, and not like an example. Remove it.")
    if scanned.blank and shared.layout != "stream":
        shared.warnings.append(
            f"{scanned.blank}: the text is empty. Such rows are kept, so remove any that you do not want."
        )


def _is_scored(shared: SharedSplitState, source: Source, role: Role, scanned: Scan, target: Keys | None) -> bool:
    """Whether the split keeps its target column. Only a test set may have none."""
    targets = scanned.targets
    is_mark = UNLABELLED not in shared.labels and (shared.layout == "labels" or set(targets.labels) == {UNLABELLED})
    unlabelled = targets.empty.count + (targets.labels[UNLABELLED] if is_mark else 0)
    if role == "test" and (target is None or unlabelled == scanned.rows):
        shared.warnings.append(
            f"{source.name} has no {shared.target!r} values to score against, so it gets predictions only."
        )
        return False
    if role == "test" and unlabelled and shared.layout != "answers":
        first = targets.empty.first[0] if targets.empty else targets.label_places[UNLABELLED]
        shared.warnings.append(
            f"{first}: {unlabelled:,} of {scanned.rows:,} rows are unlabelled (empty or -1), so this test set gets "
            "predictions only. Remove those rows to get scores as well."
        )
        return False
    if unlabelled == scanned.rows:
        fix = "Set target to another column" if role == "train" else "Set validation to labelled data"
        raise UserError(f"{source.name}: {shared.target!r} is empty or -1 (unlabelled) in every row. {fix}.")
    if targets.empty and shared.layout != "answers":
        raise UserError(f"{targets.empty}: {shared.target!r} is empty. Fill it in, or remove such rows.")
    if targets.empty:
        shared.warnings.append(
            f"{targets.empty}: {shared.target!r} is empty. Such rows are kept, with an empty answer."
        )
    return True


def _add_labels(shared: SharedSplitState, source: Source, role: Role, scanned: Scan, target: str, drops: bool) -> None:
    check_labels(scanned, target)
    counts, places = dict(scanned.targets.labels), scanned.targets.label_places
    if drops:
        shared.warnings.append(
            f"{places[UNLABELLED]}: the label -1 means unlabelled, "
            f"so {counts.pop(UNLABELLED):,} of {scanned.rows:,} rows are left out."
        )
    if role == "train":
        if len(counts) < 2:
            fix = "Raise max_rows, or shuffle the file" if source.limit else "Set target to another column"
            raise UserError(f"{source.name}: {target!r} has only the label {next(iter(counts))!r}. {fix}.")
        shared.labels, shared.class_order = counts, _own_classes(source, target)
        shared.warnings += label_warnings(scanned, counts)
    elif unseen := [label for label in counts if not shared.labels.get(label)]:
        shown, known = ", ".join(map(repr, unseen[:5])), ", ".join(map(repr, list(shared.label_counts())[:5]))
        if len(unseen) == len(counts):
            raise UserError(
                f"{places[unseen[0]]}: the labels are {shown}, but the training data has {known}. "
                "Use the same label names in both."
            )
        shared.labels |= dict.fromkeys(unseen, 0)
        shared.warnings.append(
            f"{places[unseen[0]]}: no training row has the label {shown}, so the model cannot learn it."
        )
