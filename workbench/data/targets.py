"""Decides whether a target column holds classes, numbers or text, and validates its values."""

import re

from ..errors import UserError
from ..spec import Spec
from ..tasks.task import Kind, Layout
from . import limits, names
from .headers import is_numeral
from .scan import UNLABELLED, Scan
from .source import Source

FEW_CLASSES = 20
MISSING_VALUES = {"nan", "n/a", "na", "null", "<na>", "inf", "?"}


def target_layout(scanned: Scan, source: Source, target: str, kind: Kind) -> Layout:
    labels, name = scanned.targets.labels, names.last_part(target)
    rows, is_class_name = labels.total(), name in names.CLASS_NAMES
    repeats = scanned.targets.overflow is None and len(labels) <= max(2, rows / 2)
    can_generate = kind != "encoder"
    if any(names.normalized(column) == names.normalized(target) for column in source.classes):
        return "labels"
    if can_generate and name in names.ANSWER_NAMES and not (repeats and len(labels) <= FEW_CLASSES and rows > 4):
        return "answers"
    numerals = [label for label in labels if is_numeral(label)]
    is_mostly_numeric = sum(labels[label] for label in numerals) > rows / 2
    # Among integer labels, a word that occurs in many rows is one more class, as in 1, 2 and "other".
    has_named_class = any(count > max(rows / 10, 2) for label, count in labels.items() if not is_numeral(label))
    if is_mostly_numeric and not (has_named_class and all(map(str.isdecimal, numerals))):
        whole = sorted(int(label) for label in labels if label.removeprefix("-").isdecimal())
        if len(whole) < len(labels) or scanned.targets.overflow:
            return "numbers"  # If a few values are words, `number_style` reports the first of them.
        is_dense = whole[0] in (-1, 0, 1) and whole[-1] <= 2 * len(whole) + 1
        is_few = len(whole) <= FEW_CLASSES and (is_dense or repeats)
        return "labels" if is_few or (is_class_name and (is_dense or repeats)) else "numbers"
    is_short = all(len(label) <= 60 for label in labels)
    is_few = is_short and (
        (repeats and len(labels) <= min(100, rows - 1)) or (is_class_name and (repeats or rows <= FEW_CLASSES))
    )
    if can_generate and not is_few:
        return "answers"
    if not repeats and rows > FEW_CLASSES:
        raise UserError(
            f"{source.name}: the values of {target!r} rarely repeat, so they do not look like classes, and an "
            "encoder-only model cannot generate text. Set target to another column, choose another model, "
            "or set task = classification."
        )
    return "labels"


def number_style(scanned: Scan, source: Source, target: str, spec: Spec) -> str:
    """The name of the converter that can parse every value of the column."""
    targets = scanned.targets
    by_mark = {".": ["number", "grouped_number"], ",": ["comma_number"]}
    styles = by_mark.get(spec.decimal, [*by_mark["."], *by_mark[","]])
    working = [style for style in styles if style not in targets.errors]
    if not working:
        _, place, value = max(targets.errors[style] for style in styles)
        raise UserError(
            f"{place}: {target!r} is {value}, but the column holds numbers. Fix that row, set decimal, "
            "or set task = classification if the values are classes."
        )
    # 1.234 is read as a decimal fraction, unless semicolons suggest a locale in which the dot separates thousands.
    is_usual = working[0] == "number" and source.dialect.get("separator") != ";"
    if len(working) > 1 and "comma_number" in working and targets.ambiguous and not is_usual:
        place, value = targets.ambiguous
        raise UserError(
            f"{place}: the separator in {value} could be a decimal mark or a thousands separator. "
            'Set decimal to "." or ",".'
        )
    return working[0]


def check_labels(scanned: Scan, target: str) -> None:
    if place := scanned.targets.overflow:
        raise UserError(
            f"{place}: {target!r} has more than {limits.CLASSES:,} classes, or a label longer than "
            f"{limits.LABEL_CHARACTERS} characters. Set target to another column, or set task to regression or seq2seq."
        )


def ordered(counts: dict[str, int], own_order: list[str]) -> dict[str, int]:
    if own_order and set(counts) <= set(own_order):
        return {label: counts.get(label, 0) for label in own_order}
    try:
        return {label: counts[label] for label in sorted(sorted(counts), key=float)}
    except ValueError:
        return dict(sorted(counts.items()))


def label_warnings(scanned: Scan, counts: dict[str, int]) -> list[str]:
    places, warnings = scanned.targets.label_places, []
    if UNLABELLED in counts and set(counts) != {UNLABELLED, "1"}:
        warnings.append(
            f"{places[UNLABELLED]}: the label -1, on {counts[UNLABELLED]:,} rows, is trained as a class. "
            "If it means unlabelled, remove those rows."
        )
    spellings: dict[str, str] = {}
    for label in counts:
        if (other := spellings.setdefault(names.normalized(label), label)) != label:
            warnings.append(f"{places[label]}: the labels {other!r} and {label!r} are trained as two classes.")
    is_large = sum(counts.values()) >= 10 * len(counts)
    for label, count in counts.items():
        if label.lower() in MISSING_VALUES or re.fullmatch(r"#[A-Z/0]+[!?]?", label):
            warnings.append(f"{places[label]}: {label!r} looks like a missing value, but is trained as a class.")
        elif count == 1 and is_large:
            warnings.append(f"{places[label]}: only this row has the label {label!r}. Check that it is not a typo.")
    return warnings[:5]
