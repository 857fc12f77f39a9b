"""Refuses data in shapes that no task reads. Read as another shape, each of them would teach the wrong thing."""

import re
from typing import Any

from ..errors import UserError
from ..recipe.runtime.readers.lists import listed_items
from ..spec import Spec
from ..tasks import TASKS
from . import names
from .columns import filled_values, sample_values
from .conversations import SPEAKERS
from .source import Source

_JUDGEMENT = re.compile(r"winner.*|.*preference.*|preferred.*|chosen|choice|better.*|labels?")


def check_message_rows(source: Source, spec: Spec) -> None:
    """With a message in each row, the roles would be taken for classes."""
    column = names.first_named(["role", "from", "speaker"], list(source.columns))
    if column and spec.task == "auto" and spec.target is None and not spec.text and "." not in column:
        roles = {SPEAKERS.get(str(value).strip().lower()) for value in filled_values(source, column)}
        if {"user", "assistant"} <= roles:
            raise UserError(
                f"{source.name} holds one message in each row. Put each conversation in one row, as a list of "
                f"messages. To classify the messages by their role instead, set target to {column!r}."
            )


def check_comparison(source: Source, spec: Spec, candidates: list[str]) -> None:
    judgements = [column for column in source.columns if _JUDGEMENT.fullmatch(names.squeezed(column))]
    # Two texts and a label are a sentence pair, unless they are two answers.
    if len(candidates) == 2 and judgements and "text" not in candidates[0].lower() and spec.target is None:
        raise UserError(
            f"{source.name} is a preference dataset: {judgements[0]!r} compares the answers in {candidates[0]!r} and "
            f"{candidates[1]!r}. To train on these preferences, put the better answers in a column named chosen "
            f'and the worse in one named rejected. Or set task = classification and target = "{judgements[0]}".'
        )


def check_spans(source: Source, spec: Spec) -> None:
    """Refuse entities that are marked by their offsets, unless the job's target is some other column."""
    for field in dict.fromkeys(keys[0] for keys in source.columns.values()):
        if not any(_has_spans(listed_items(value) or value) for value in sample_values(source, (field,))):
            continue
        plain = [name for name, keys in source.columns.items() if keys[0] != field and 0 not in keys]
        is_text = (field,) in source.columns.values()
        if spec.target is None:
            is_other_job = names.first_named(names.TARGET_NAMES, plain) is not None
        elif spec.target:
            is_written = is_text and spec.task != "auto" and TASKS[spec.task].writes_text
            is_other_job = is_written or names.normalized(spec.target.partition(".")[0]) != names.normalized(str(field))
        else:
            is_other_job = bool(plain)
        if not is_other_job and not (is_text and str(field).lower() in names.REPLY_NAMES):
            raise UserError(
                f"{source.name}: {field!r} marks named entities as spans of the text, but token classification needs "
                "a tag for each word. Export the data in the CoNLL format, or as lists of tokens and tags."
            )


def _has_spans(value: Any, depth: int = 0) -> bool:
    """Whether a value holds spans such as [0, 5, "LOC"] or {"start": 0, "end": 5, "label": "LOC"}."""
    if depth > 6 or not isinstance(value, dict | list):
        return False
    if isinstance(value, dict):
        keys = " ".join(map(str, value)).lower()
        is_span = all(re.search(name, keys) for name in (r"\b(start|begin)", r"\bend", r"\b(label|type|tag|entity)"))
        is_span = is_span and (depth > 0 or all(isinstance(item, list) for item in value.values()))
    else:
        is_span = depth > 0 and list(map(type, value)) == [int, int, str]
    items = value.values() if isinstance(value, dict) else value[:5]
    return is_span or any(_has_spans(item, depth + 1) for item in items)
