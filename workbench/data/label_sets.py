"""Finds the labels of multi-label data: a list, labels joined in one text, or a column of 0 and 1 for each label."""

import re
from collections import Counter
from dataclasses import dataclass, field

from ..errors import UserError
from ..recipe.runtime.readers.lists import NO, YES
from ..recipe.runtime.readers.values import as_label
from ..spec import Spec
from ..tasks import TASKS
from ..tasks.task import Kind
from . import names
from .columns import column_keys, column_name, filled_values, find_column, sample_values, with_whole_lists
from .joined_labels import LIST, SEPARATORS, find_joined
from .proposal import propose_columns
from .scan import Reading, scan
from .source import Source
from .statistics import column_stats

_LABEL_NAMES = [*names.LABEL_LIST_NAMES, *names.CLASS_NAMES]


@dataclass(frozen=True)
class LabelSets:
    target: str  # With `columns`, it is a name that the file does not have.
    separator: str = ""
    columns: list[str] = field(default_factory=list)


def asks_for_label_sets(spec: Spec) -> bool:
    if spec.task == "auto":
        return bool(spec.label_columns) or spec.label_separator.lower() not in ("auto", "none")
    return "label_sets" in TASKS[spec.task].layouts


def find_label_sets(source: Source, spec: Spec, kind: Kind, given: list[str]) -> LabelSets:
    """For a job that asks for them, so that even a column with one label in each row will do."""
    made_up = _made_up_name(source)
    if spec.label_columns:
        if spec.target and spec.target != made_up:
            raise UserError("Both target and label_columns say where the labels are. Unset one of them.")
        columns = [column_name(source, column_keys(source, name)) for name in spec.label_columns]
        return LabelSets(made_up, columns=list(dict.fromkeys(columns)))
    flags = _flag_columns(source, given)
    if spec.target == made_up and len(flags) > 1:  # A run's own spec has that name as its target.
        return LabelSets(made_up, columns=flags)
    target = spec.target
    if not target:
        whole = [name for name in with_whole_lists(source).columns if name not in [*given, *flags]]
        target = names.first_named(_LABEL_NAMES, whole)
        if len(flags) > 1 and not (target and names.last_part(target) in names.LABEL_LIST_NAMES):
            return LabelSets(made_up, columns=flags)
        target = target or propose_columns(source, spec.replace(task="multi_label"), kind, given)[1]
    if not target:
        raise UserError(
            f"{source.name} has no obvious labels. Set target to the column that lists them, or label_columns to a "
            f"column for each, among: {', '.join(list(source.columns)[:30])}."
        )
    target = target if spec.target else target.removesuffix(".0")
    return LabelSets(target, find_separator(with_whole_lists(source, target), target, spec))


def find_separator(source: Source, target: str, spec: Spec) -> str:
    """What joins the labels in a column that is known to hold any number of them. It is empty where nothing does."""
    if spec.label_separator != "auto":
        words = {"none": "", "space": " ", "tab": "\t", "\\t": "\t", "newline": "\n", "\\n": "\n"}
        return words.get(spec.label_separator.lower(), spec.label_separator)
    keys = column_keys(source, target)
    values = sample_values(source, keys)
    if keys in source.survey.longer_lists or any(isinstance(value, list | dict) for value in values):
        counts = Counter(value for value in values if isinstance(value, str))
    else:
        counts = scan(source, Reading((), keys), source.limit).targets.labels
    if found := find_joined(names.last_part(target), counts, spec):
        return found[0].replace(LIST, "")
    texts = [text for text in counts if not text.startswith(LIST)]
    if separator := next((mark for mark in (*SEPARATORS, "\n") if any(mark in text for text in texts)), ""):
        return separator
    parts = {part for text in texts if " " in text for part in text.split()}
    return " " if parts and all(part in counts or part.isdecimal() for part in parts) else ""


def find_label_columns(source: Source, spec: Spec, target: str | None) -> LabelSets | None:
    """Lists of labels, or a column of 0 and 1 for each label. `target` is the user's or the proposed one."""
    is_open = spec.target is None and not (target and names.last_part(target) in names.TARGET_NAMES)
    if is_open and _writes_text(spec) and target is None:
        return None
    for column, keys in source.columns.items():
        own, name = column.removesuffix(".0"), next(key for key in reversed(keys) if isinstance(key, str)).lower()
        is_label_name, is_given = name in _LABEL_NAMES, names.normalized(own) == names.normalized(spec.target or "")
        if not (is_given or (is_open and is_label_name) or (column == target and spec.target is None)):
            continue
        is_labels = is_label_name or (
            not re.fullmatch(names.ANSWER_WORD, name) and column_stats(source, column).is_categorical
        )
        if keys[-1] == 0 and is_labels and (place := source.survey.longer_lists.get(keys[:-1])):
            return _found(spec, f"{place}: {own!r} is a list of several labels", _lists(source, own, spec))
        has_empty_lists = keys[-1] == 0 and [] in sample_values(source, keys[:-1])
        has_lists = keys[-1] != 0 and any(isinstance(value, list) for value in filled_values(source, column))
        if is_labels and (has_lists or (keys[-1] == 0 and (is_given or has_empty_lists) and spec.task == "auto")):
            return _found(spec, f"{source.name}: {own!r} is a list of labels in some rows", _lists(source, own, spec))
        if column != target and keys[-1] != 0 and is_label_name:  # The target is checked later, on all its rows.
            rows = list(zip(map(str, sample_values(source, keys)), source.survey.places, strict=True))
            if found := find_joined_labels(column, Counter(label for label, _ in rows), dict(reversed(rows)), spec)[0]:
                return found
    flags = _flag_columns(source, spec.text) if is_open else []
    if len(flags) > 1 and (target is None or target in flags):
        finding = f"{source.name} has a yes-or-no column for each of {', '.join(flags[:10])}"
        fix = f' To learn only one of them, set target = "{flags[0]}".'
        return _found(spec, finding, LabelSets(_made_up_name(source), columns=flags), fix)
    return None


def find_joined_labels(
    target: str, counts: Counter[str], places: dict[str, str], spec: Spec
) -> tuple[LabelSets | None, list[str]]:
    """Labels that are joined in one text. If the user asks for them as classes, there is only a warning."""
    if _writes_text(spec) or spec.label_separator.lower() == "none":
        return None, []
    if not (found := find_joined(names.last_part(target), counts, spec)):
        return None, []
    separator, label = found
    finding = f"{places[label]}: {target!r} is {label!r:.60}, which joins several labels"
    if spec.task == "classification" and spec.target:
        return None, [f"{finding}, and each combination is one class. To learn each label, set task = multi_label."]
    fix = f' To train each combination as one class, set task = classification and target = "{target}".'
    return _found(spec, finding, LabelSets(target, separator.replace(LIST, "")), fix), []


def _found(spec: Spec, finding: str, label_sets: LabelSets, fix: str = "") -> LabelSets:
    if spec.task != "auto":
        raise UserError(f"{finding}, so this is multi-label data. Set task = multi_label.{fix}")
    return label_sets


def _lists(source: Source, target: str, spec: Spec) -> LabelSets:
    return LabelSets(target, find_separator(with_whole_lists(source, target), target, spec))


def _writes_text(spec: Spec) -> bool:
    return spec.task != "auto" and TASKS[spec.task].writes_text


def _made_up_name(source: Source) -> str:
    name = "labels"
    while find_column(with_whole_lists(source), name):
        name = f"all_{name}"
    return name


def _flag_columns(source: Source, given: list[str]) -> list[str]:
    """Beside two clear ones, a column counts that is mostly blank, or that has a stray value for the check to name."""
    flags, clear = [], 0
    for column, keys in source.columns.items():
        if 0 not in keys and not names.is_metadata(column) and column not in given:
            values = filled_values(source, column)
            binary = sum(
                isinstance(value, str | int | float) and as_label(value).lower() in YES + NO for value in values
            )
            flags += [column] if binary > 0.9 * len(values) else []
            clear += binary == len(values) and binary * 10 >= len(source.sample)
    return flags if clear > 1 else []
