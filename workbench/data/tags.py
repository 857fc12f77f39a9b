"""Finds the columns that hold a sentence's words and a tag for each of them."""

import re
from contextlib import suppress
from typing import Any

from ..errors import UserError
from ..recipe.runtime.readers.lists import listed_items, split_items
from ..spec import Spec
from ..tasks import TASKS
from . import names
from .columns import column_keys, column_name, find_column, holds_chat, sample_values, with_whole_lists
from .conll import are_entity_tags
from .source import Source, is_empty
from .unsupported import check_spans

_TAGS_BY_RANK = ["ner_tags", "ner", "ner_labels", "tags", "labels", "tag", "label", "slots", "upos", "pos_tags", "pos"]


def find_tags(source: Source, spec: Spec) -> tuple[str, str] | None:
    """The words' and the tags' columns in `with_whole_lists(source)`, or None if the job is about something else."""
    is_asked = spec.task != "auto" and "tags" in TASKS[spec.task].layouts
    whole = with_whole_lists(source)
    has_chat = any(holds_chat(source, keys) for keys in source.columns.values())
    if not is_asked and (source.is_plain_text or has_chat):
        return None
    items = {name: [_items(value) for value in sample_values(whole, keys)] for name, keys in whole.columns.items()}
    tagged = _tag_columns(whole, items)
    if not is_asked and (not tagged or _is_other_job(whole, spec, tagged)):
        if not tagged:
            check_spans(source, spec)
        return None
    if not is_asked and spec.task != "auto":
        raise UserError(
            f"{source.name}: {tagged[0]!r} has a tag for each word, which {spec.task} cannot learn. "
            "Set task = token_classification."
        )
    if len(spec.text) > 1 or spec.prompt:
        raise UserError("Token classification reads one column of words as it is. Set text to it, and unset prompt.")
    if not tagged:
        check_spans(source, spec)
    tags = column_name(whole, column_keys(whole, spec.target)) if spec.target else next(iter(tagged), None)
    tags = tags or names.first_named(_TAGS_BY_RANK, list(whole.columns))
    words = column_name(whole, column_keys(whole, spec.text[0])) if spec.text else tags and _words(whole, items, tags)
    if not tags or not words or words == tags:
        raise UserError(
            f"{source.name} has no column of words with a column of their tags. Set text and target to those, among: "
            f"{', '.join(list(whole.columns)[:30])}. For a file with a word on each line, set file_format = conll."
        )
    lengths = [max(map(len, row)) for row in zip(items.get(words, []), items.get(tags, []), strict=False)]
    if sum(length == 1 for length in lengths) > 0.9 * len(lengths):
        raise UserError(
            f"{source.name} has a tag for each word, but nothing shows which words make a sentence. Save it in the "
            "CoNLL format, with a blank line only after each sentence, or as CSV with a column named sentence_id."
        )
    return words, tags


def find_words(source: Source, name: str) -> str | None:
    """The column of a validation, test or prediction file that holds the words, or a raw text."""
    if keys := find_column(source, name):
        return column_name(source, keys)
    columns = list(source.columns)
    return columns[0] if len(columns) == 1 else names.first_named([*names.WORD_NAMES, *names.TEXT_NAMES], columns)


def _items(value: Any) -> list[Any]:
    with suppress(ValueError, RecursionError):
        return split_items(value, None)
    return []


def _is_list(source: Source, column: str) -> bool:
    values = [value for value in sample_values(source, source.columns[column])[:50] if not is_empty(value)]
    return sum(listed_items(value) is not None for value in values) > len(values) / 2


def _tag_columns(source: Source, items: dict[str, list[list[Any]]]) -> list[str]:
    """The columns that may hold the tags, with the likeliest first."""
    if source.dialect["reader"] == "conll":
        return [name for name in ("tags", "upos") if name in source.columns] or list(source.columns)
    entities = [
        name
        for name, rows in items.items()
        if are_entity_tags([tag for row in rows for item in row[:100] for tag in str(item).split(",") if tag])
    ]
    aligned = [name for name in items if name not in entities and _is_aligned(source, items, name)]

    def rank(name: str) -> tuple[bool, int]:
        own = names.last_part(name)
        is_entities = (name in entities and "chunk" not in own) or "ner" in re.split(r"[_ ]", own)
        return not is_entities, _TAGS_BY_RANK.index(own) if own in _TAGS_BY_RANK else len(_TAGS_BY_RANK)

    return sorted(entities + aligned, key=rank)


def _is_aligned(source: Source, items: dict[str, list[list[Any]]], tags: str) -> bool:
    own = names.last_part(tags)
    is_named = bool(names.TAG_NAME.fullmatch(own))
    if own in names.WORD_NAMES or max(map(len, items[tags])) < 2 or not (is_named or _is_list(source, tags)):
        return False
    if not (words := _words(source, items, tags)):
        return False
    share, has_name = _share_aligned(items[words], items[tags]), names.last_part(words) in names.WORD_NAMES
    if _is_list(source, words):
        are_words = not any(" " in str(word).strip() for row in items[words][:20] for word in row)
        return share >= 0.5 if has_name and is_named else share >= 0.9 and are_words and (has_name or is_named)
    # By chance, a short text may have as many words as labels. But labels do not repeat within a row.
    repeats = any(len(set(map(str, row))) < len(row) for row in items[tags])
    return is_named and share >= 0.9 and repeats and len(set(map(len, items[tags]))) > 1


def _share_aligned(words: list[list[Any]], tags: list[list[Any]]) -> float:
    return sum(len(first) == len(second) for first, second in zip(words, tags, strict=True)) / len(words)


def _words(source: Source, items: dict[str, list[list[Any]]], tags: str) -> str | None:
    if source.dialect["reader"] == "conll":
        return "tokens"
    candidates = [
        name
        for name, rows in items.items()
        if name != tags and not names.is_metadata(name.replace("source", "text"))
        if any(isinstance(word, str) for row in rows for word in row)
        if not names.TAG_NAME.fullmatch(names.last_part(name))
    ]

    def likelihood(name: str) -> tuple[bool, bool, bool, int]:
        is_aligned = _share_aligned(items[name], items.get(tags, items[name])) >= 0.5
        vocabulary = len({str(word) for row in items[name][:100] for word in row})
        return is_aligned, _is_list(source, name), names.last_part(name) in names.WORD_NAMES, vocabulary

    return max(candidates, key=likelihood, default=None)


def _is_other_job(source: Source, spec: Spec, tagged: list[str]) -> bool:
    """Whether the job's target is another column, or the tags are a text for a generative model to write."""
    if source.has_word_rows:
        return False
    is_text = not any(isinstance(value, list) for value in sample_values(source, source.columns[tagged[0]]))
    if is_text and tagged[0].lower() in names.REPLY_NAMES:
        return True
    plain = [
        name
        for name, keys in source.columns.items()
        if name not in tagged and not any(isinstance(value, list) for value in sample_values(source, keys))
    ]
    if spec.target is None:
        return names.first_named(names.TARGET_NAMES, plain) is not None
    if not spec.target:
        return bool(plain)
    writes_text = spec.task != "auto" and TASKS[spec.task].writes_text
    return (is_text and writes_text) or names.normalized(spec.target) not in map(names.normalized, tagged)
