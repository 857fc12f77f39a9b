"""One split checked against the job, and the dialect that the script gets for it."""

from dataclasses import dataclass, field
from typing import Any

from ..errors import UserError
from ..spec import Spec
from . import limits
from .columns import no_such_column
from .facts import Layout, Split
from .headers import is_numeral
from .names import folded
from .scan import UNLABELLED, Scan, scan
from .source import Keys, Role, Source
from .targets import check_labels, label_warnings, number_style, ordered

TOTALS = {"total", "totals", "grand total", "sum", "average", "mean"}


@dataclass
class Job:
    """What the splits share. The training split is checked first, and the others add the labels that it lacks."""

    spec: Spec
    layout: Layout
    target: str | None
    labels: dict[str, int] = field(default_factory=dict)
    class_order: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)

    def label_counts(self) -> dict[str, int]:
        return ordered(self.labels, self.class_order)


def check_split(job: Job, source: Source, role: Role, columns: dict[str, Keys]) -> Split:
    inputs = {name: keys for name, keys in columns.items() if name != job.target}
    target = columns.get(job.target) if job.target else None
    if job.target and target is None and role != "test":
        raise no_such_column(source, job.target, "Validation data needs it; data without it can be a test set.")
    # A stream is not fetched twice for the sake of a check, unless its targets have to be known.
    is_sampled = target is None and source.dialect.get("take", 0) > limits.SAMPLE_ROWS
    limit = limits.SAMPLE_ROWS if is_sampled else source.limit
    scanned = scan(source, tuple(inputs.values()), target, job.layout == "chat", limit)
    drops = job.layout == "labels" and _has_unlabelled_rows(job, source, role, scanned)
    if drops and limit:  # `max_rows` counts the rows that are kept.
        scanned = scan(source, tuple(inputs.values()), target, False, None, limit)
    job.warnings += source.warnings
    _check_inputs(job, source, scanned, list(inputs))
    converter = {"chat": "chat", "stream": "line"}.get(job.layout, "optional" if is_sampled else "text")
    convert = dict.fromkeys(inputs, converter)
    if job.target and _is_scored(job, source, role, scanned, target):
        convert[job.target] = "label" if job.layout == "labels" else "text"
        if job.layout == "numbers":
            convert[job.target] = number_style(scanned, source, job.target, job.spec)
        elif job.layout == "labels":
            _add_labels(job, source, role, scanned, job.target, drops)
    split = split_of(source, columns, convert, scanned, None if is_sampled else scanned.rows)
    if drops:
        return Split(split.location, split.dialect | {"drop_unlabelled": job.target}, scanned.labelled)
    return split


def split_of(
    source: Source, columns: dict[str, Keys], convert: dict[str, str], scanned: Scan, rows: int | None
) -> Split:
    convert = {
        name: "optional" if kind == "text" and columns[name] in scanned.with_gaps else kind
        for name, kind in convert.items()
    }
    keys = {name: list(columns[name]) for name in convert if columns[name] != (name,)}
    dialect: dict[str, Any] = source.dialect | ({"keys": keys} if keys else {}) | {"convert": convert}
    return Split(source.found.location, dialect, rows)


def _has_unlabelled_rows(job: Job, source: Source, role: Role, scanned: Scan) -> bool:
    """Whether -1 marks rows to leave out. Among numbers it may be a class, and a test set keeps every row."""
    labels = scanned.targets.labels
    if role == "test" or UNLABELLED not in labels:
        return False
    if role == "validation":
        return UNLABELLED not in job.labels
    if own := _own_classes(source, job.target or ""):
        return UNLABELLED not in own
    return not any(is_numeral(label) for label in labels if label != UNLABELLED)


def _own_classes(source: Source, target: str) -> list[str]:
    return next((own for name, own in source.classes.items() if folded(name) == folded(target)), [])


def _check_inputs(job: Job, source: Source, scanned: Scan, names: list[str]) -> None:
    if scanned.blank.count == scanned.rows:
        raise UserError(f"{source.name}: {' and '.join(names)} is empty in every row. Set text to another column.")
    if scanned.unanswered:
        raise UserError(f"{scanned.unanswered}: the conversation has no answer to learn. Add one, or take the row out.")
    if job.layout == "stream" and scanned.with_gaps:
        raise UserError(f"{scanned.blank}: there is no text. Take such rows out.")
    cells = [folded(str(value)).rstrip(":") for value in scanned.last_record.values() if value != ""]
    has_own_label = scanned.last_place in scanned.targets.label_places.values()
    is_sum = job.layout == "numbers" or (job.layout == "labels" and has_own_label)
    if is_sum and source.is_table and cells and cells[0] in TOTALS:
        raise UserError(f"{scanned.last_place} looks like a row of totals, not an example. Take it out.")
    if scanned.blank and job.layout != "stream":
        job.warnings.append(f"{scanned.blank}: the text is empty. Such rows are kept; take them out if unwanted.")


def _is_scored(job: Job, source: Source, role: Role, scanned: Scan, target: Keys | None) -> bool:
    """Whether the split keeps its target column. Only a test set may go without."""
    targets = scanned.targets
    is_mark = UNLABELLED not in job.labels and (job.layout == "labels" or set(targets.labels) == {UNLABELLED})
    unlabelled = targets.empty.count + (targets.labels[UNLABELLED] if is_mark else 0)
    if role == "test" and (target is None or unlabelled == scanned.rows):
        job.warnings.append(f"{source.name} has no {job.target!r} to score against: it gets predictions only.")
        return False
    if role == "test" and unlabelled and job.layout != "answers":
        first = targets.empty.first[0] if targets.empty else targets.label_places[UNLABELLED]
        job.warnings.append(
            f"{first}: {unlabelled:,} of {scanned.rows:,} rows are unlabelled (empty or -1), so this test set gets "
            "predictions only. Take those rows out to have it scored."
        )
        return False
    if unlabelled == scanned.rows:
        cure = "Set target to another column" if role == "train" else "Set validation to labelled data"
        raise UserError(f"{source.name}: {job.target!r} is empty or -1 (unlabelled) in every row. {cure}.")
    if targets.empty and job.layout != "answers":
        raise UserError(f"{targets.empty}: {job.target!r} is empty. Fill it in, or take such rows out.")
    if targets.empty:
        job.warnings.append(f"{targets.empty}: {job.target!r} is empty. Such rows are kept, with an empty answer.")
    return True


def _add_labels(job: Job, source: Source, role: Role, scanned: Scan, target: str, drops: bool) -> None:
    check_labels(scanned, target)
    counts, places = dict(scanned.targets.labels), scanned.targets.label_places
    if drops:
        job.warnings.append(
            f"{places[UNLABELLED]}: the label -1 means unlabelled, "
            f"so {counts.pop(UNLABELLED):,} of {scanned.rows:,} rows are left out."
        )
    if role == "train":
        if len(counts) < 2:
            cure = "Raise max_rows, or shuffle the file" if source.limit else "Set target to another column"
            raise UserError(f"{source.name}: {target!r} has only the label {next(iter(counts))!r}. {cure}.")
        job.labels, job.class_order = counts, _own_classes(source, target)
        job.warnings += label_warnings(scanned, counts)
    elif unseen := [label for label in counts if not job.labels.get(label)]:
        shown, known = ", ".join(map(repr, unseen[:5])), ", ".join(map(repr, list(job.label_counts())[:5]))
        if len(unseen) == len(counts):
            raise UserError(f"{places[unseen[0]]}: the labels are {shown}, but {known} in training. Name them alike.")
        job.labels |= dict.fromkeys(unseen, 0)
        job.warnings.append(f"{places[unseen[0]]}: no training row has the label {shown}, so it cannot be learnt.")
