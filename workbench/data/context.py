"""Finds the columns that accompany a conversation or a prompt: its context, and a verdict on its answer."""

import re
from collections.abc import Collection
from typing import Any

from ..recipe.runtime.readers.rows import CONVERTERS
from . import names
from .columns import filled_values
from .source import Keys, Source

CONTEXT_CONVERTERS = {"system": "optional", "history": "history", "tools": "tools", "reasoning": "optional"}


def context_columns(source: Source, used: dict[str, Keys], with_reasoning: bool = True) -> dict[str, str]:
    """Map each kind of context to the source's column that holds it. `used` holds the job's own columns."""
    taken = {*map(names.context_kind, used), *([] if with_reasoning else ["reasoning"])}
    parents = {(), *(keys[:-1] for keys in used.values())}  # OpenAI keeps input.tools beside input.messages.
    columns = {
        names.squeezed(str(keys[-1])): name
        for name, keys in source.columns.items()
        if keys[:-1] in parents and keys not in used.values() and names.normalized(name) not in source.repeated
    }
    found = {}
    for kind, aliases in names.CONTEXT_NAMES.items():
        for column in (columns[alias] for alias in aliases if alias in columns and kind not in taken):
            # A column named history may as well hold a patient's history, and one named tools a list of hammers.
            if any(_fits(CONTEXT_CONVERTERS[kind], value) for value in filled_values(source, column)):
                found[kind] = column
                break
    return found


def _fits(converter: str, value: Any) -> bool:
    if isinstance(value, str) and re.match(r"\s*\[\s*[\[{]", value):
        return True  # If it is broken JSON, the check of its row says so.
    try:
        CONVERTERS[converter](value)
    except ValueError:
        return False
    return True


def verdict_column(source: Source, used: Collection[Keys | None], beside_chat: bool) -> str | None:
    """The column that says whether each row's answer is a good one, as in the files for KTO.

    Beside plain texts, a label of 0 or 1 is more likely to be a class.
    """
    for name in names.VERDICT_NAMES:
        column = next((column for column in source.columns if names.normalized(column) == name), None)
        if column and source.columns[column] not in used:
            values = {str(value).strip().lower() for value in filled_values(source, column)}
            numbers = {"0", "1", "0.0", "1.0"} if beside_chat or name != "label" else set()
            if values and values <= {"true", "false", *numbers}:
                return column
    return None
