"""From a value as the file has it to the text that the job takes."""

import math
import re
import unicodedata
from collections.abc import Iterable
from typing import Any


def follow_keys(value: Any, keys: Iterable[Any]) -> Any:
    try:
        for key in keys:
            value = value[key] if isinstance(value, dict | list) else None
    except (LookupError, TypeError):
        return None
    return value


def as_text(value: Any) -> str:
    if value is None or isinstance(value, list | dict | bytes):
        raise ValueError("there is no value" if value is None else f"{value!r:.60} is not a text")
    return unicodedata.normalize("NFC", str(value))


def as_optional(value: Any) -> str:
    return "" if value is None or (isinstance(value, float) and math.isnan(value)) else as_text(value)


def as_line(value: Any) -> str:
    return as_text(value) + "\n"


def as_label(value: Any) -> str:
    """One name for one class: 1.0 is 1."""
    name = as_text(value).strip()
    is_whole = re.fullmatch(r"-?\d+(\.0+|(\.\d+)?[eE]\+\d+)", name) and float(name).is_integer()
    return str(int(float(name))) if is_whole else name


def is_rejected(verdict: Any) -> bool:
    """Whether the verdict on an answer is false. An answer without a verdict is kept."""
    text = as_optional(verdict).strip().lower().removesuffix(".0")
    if text not in ("", "true", "1", "false", "0"):
        raise ValueError(f"the verdict {verdict!r:.60} is neither true nor false")
    return text in ("false", "0")


def as_number(value: Any) -> str:
    number = float(as_text(value))
    if not math.isfinite(number):
        raise ValueError(f"{value!r} is not a finite number")
    return str(number)


def as_grouped_number(value: Any) -> str:
    """A number such as 1,234.5."""
    text = as_text(value).strip()
    grouped = re.fullmatch(r"[+-]?[1-9]\d{0,2}([,'\s]\d{3})+(\.\d*)?", text)
    return as_number(re.sub(r"[,'\s]", "", text) if grouped else text)


def as_comma_number(value: Any) -> str:
    """A number such as 1.234,5."""
    if not isinstance(value, str):
        return as_number(value)
    if not re.fullmatch(r"[+-]?(\d*|[1-9]\d{0,2}([.'\s]\d{3})+)(,\d*)?([eE][+-]?\d+)?", value.strip()):
        raise ValueError(f"{value!r:.60} is not a number with a decimal comma")
    return as_number(re.sub(r"[.'\s]", "", value).replace(",", "."))
