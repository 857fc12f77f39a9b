"""From a row's labels, or its words and their tags, to lists of names. They are kept as JSON."""

import json
import re
from ast import literal_eval
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from .values import as_label, as_optional, as_text, follow_keys

LIST_ITEM = r"""'(?:\\.|[^'\\])*'|"(?:\\.|[^"\\])*"|-?\d+\.?\d*|True|False"""
YES = ("1", "true", "yes", "y", "x")
NO = ("0", "false", "no", "n", "")


def listed_items(value: Any) -> list[Any] | None:
    """The items of a list, which a table's cell holds as JSON, or as Python or NumPy prints it. Otherwise None."""
    text = value.strip() if isinstance(value, str) else ""
    if text[:1] + text[-1:] in ("[]", "()", "{}"):
        with suppress(ValueError):
            return json.loads(f"[{text[1:-1]}]")
        # NumPy writes no commas, so Python's own parser would join its texts into one.
        with suppress(SyntaxError):
            if not re.sub(LIST_ITEM, "", text[1:-1]).strip(", \r\n"):
                return list(map(literal_eval, re.findall(LIST_ITEM, text)))
    return value if isinstance(value, list) else None


def split_items(value: Any, separator: str | None) -> list[Any]:
    """The items of a list, or the parts of a text. None splits at spaces, and an empty separator nowhere."""
    if (items := listed_items(value)) is not None:
        return items
    text = as_optional(value).strip()
    if re.match(r"""\[\s*["']\w""", text):
        raise ValueError(f"{text!r:.60} is not a complete list")
    return [part for part in ([text] if separator == "" else text.split(separator)) if part.strip()]


def label_name(value: Any, names: Sequence[str]) -> str:
    label = as_label(value)
    if not (names and label.removeprefix("-").isdecimal()):
        return label
    if not 0 <= int(label) < len(names):
        raise ValueError(f"the label {label} has no name, since the {len(names)} names are counted from 0")
    return names[int(label)]


def is_yes(value: Any) -> bool:
    text = as_label(as_optional(value)).lower()
    if text not in YES + NO:
        raise ValueError(f"{value!r:.60} is neither 0 nor 1")
    return text in YES


def split_labels(value: Any, separator: str) -> list[Any]:
    unquoted = isinstance(value, str) and re.fullmatch(r"""\s*[\[{]([^\[\]{}"']*)[\]}]\s*""", value)
    is_bare = unquoted and listed_items(value) is None  # As in [bug, billing].
    return split_items(unquoted[1], separator or ",") if unquoted and is_bare else split_items(value, separator)


def as_label_set(value: Any, separator: str = "", names: Sequence[str] = ()) -> str:
    labels = {label_name(item, names) for item in split_labels(value, separator)}
    return json.dumps(sorted(labels - {""}), ensure_ascii=False)


def as_label_vector(value: Any, separator: str, names: Sequence[str]) -> str:
    """A 0 or a 1 for each of the names."""
    if len(flags := split_labels(value, separator)) != len(names):
        raise ValueError(f"it has {len(flags)} values, and not a 0 or a 1 for each of the {len(names)} labels")
    return json.dumps(sorted(name for name, flag in zip(names, flags, strict=True) if is_yes(flag)), ensure_ascii=False)


def as_label_columns(record: dict[str, Any], columns: dict[str, list[Any]]) -> str:
    """A column of 0 and 1 for each label."""
    labels = []
    for name, keys in columns.items():
        try:
            labels += [name] * is_yes(follow_keys(record, keys))
        except ValueError as error:
            raise ValueError(f"for {name!r}, {error}") from None
    return json.dumps(sorted(labels), ensure_ascii=False)


def as_words(value: Any) -> str:
    return json.dumps(list(map(as_text, split_items(value, None))), ensure_ascii=False)


def as_words_or_text(value: Any) -> str:
    """Without tags, a text need not be split into words."""
    is_text = listed_items(value) is None or (isinstance(value, str) and not re.match(r"""\s*\[\s*["'\]]""", value))
    return json.dumps(as_optional(value), ensure_ascii=False) if is_text else as_words(value)


def as_tags(record: dict[str, Any], words: list[Any], tags: list[Any], names: Sequence[str] = ()) -> str:
    """`words` and `tags` are the keys of those two columns."""
    count, value = len(split_items(follow_keys(record, words), None)), follow_keys(record, tags)
    items = split_items(value, "," if isinstance(value, str) and re.match(r"\s*[^\s,]+,", value) else None)
    if len(items) != count:
        raise ValueError(f"the words number {count}, but the tags {len(items)}")
    if not all(labels := [label_name(item, names) for item in items]):
        raise ValueError(f"word {labels.index('') + 1} has no tag")
    return json.dumps(labels, ensure_ascii=False)
