"""Tells labels that are joined in one text, as in bug;billing, from classes and numbers that hold a separator."""

import re
from collections import Counter
from contextlib import suppress
from itertools import pairwise

from ..recipe.runtime.readers.lists import split_labels
from ..spec import Spec
from . import names
from .headers import is_numeral

SEPARATORS = (";", "|", ",")
LIST = "["  # In place of a separator, for a list that is written as text.


def find_joined(name: str, counts: Counter[str], spec: Spec) -> tuple[str, str] | None:
    """The separator and one of the values that join several labels, if the column as a whole is made that way."""
    is_plural, is_label_name = name in names.LABEL_LIST_NAMES, name in (*names.LABEL_LIST_NAMES, *names.CLASS_NAMES)
    for separator in (LIST, *SEPARATORS, *(["\n", " "] if is_plural else [])):
        parts = {label: _split_label(label, separator) for label in counts}
        joined = {label: tags for label, tags in parts.items() if len(tags) > 1}
        uses = Counter(tag for tags in parts.values() for tag in set(tags))
        is_vocabulary = is_label_name or len(uses) <= counts.total() / 2
        if not joined or not is_vocabulary or any(len(tag) > 60 for tag in uses):
            continue
        inner = [tag for tags in joined.values() for tag in tags]
        is_shared = sum(uses[tag] > 1 for tag in inner) > len(inner) / 2
        # In "Lyon, France" or "Sport|Tennis" each part keeps its position, while a tag may come first or later.
        moves = not {tags[0] for tags in parts.values() if tags}.isdisjoint(
            tag for tags in joined.values() for tag in tags[1:]
        )
        if separator == LIST:
            is_tags = True
        elif separator == " ":
            is_tags = all(tag in counts for tag in inner)
        elif separator == "," and all(map(is_numeral, joined)):
            may_be_numbers = spec.decimal != "auto" or spec.task == "regression" or name in names.NUMBER_NAMES
            is_tags = not may_be_numbers and _are_label_numbers(list(joined.values()), is_plural)
        elif separator == ",":
            is_tags = (moves and is_shared) or (is_plural and (moves or is_shared))
        else:
            is_tags = moves or is_plural
        if is_tags:
            return separator, next(iter(joined))
    return None


def _split_label(label: str, separator: str) -> list[str]:
    if separator == LIST:
        with suppress(ValueError):  # The check of every row names a list that is broken.
            return [str(item).strip() for item in split_labels(label, "")]
        return [label]
    return [part.strip() for part in label.split(separator) if part.strip()]


def _are_label_numbers(joined: list[list[str]], is_plural: bool) -> bool:
    """Tell 3,4 and 0,3,5 as the numbers of labels from numbers with a decimal comma or with thousands."""
    if not all(re.fullmatch(r"0|[1-9]\d?", tag) for tags in joined for tag in tags[1:]):
        return False
    if not all(tags[0].isdecimal() for tags in joined):
        return False
    ascend = all(int(first) < int(second) for tags in joined for first, second in pairwise(tags))
    if longer := sum(len(tags) > 2 for tags in joined):
        return ascend or longer > 1 or is_plural
    fractions = {tags[1] for tags in joined} - {"5", "25", "75"}
    return is_plural or (ascend and len(fractions) > 2 and any(tags[0] != "0" for tags in joined))
