"""Recognizes the kinds of data that have no task yet: preference, multi-label and token classification.

Read as any of the tasks that exist, each of them would teach the wrong thing, so they are refused by name.
"""

import re
from collections import Counter
from collections.abc import Collection
from contextlib import suppress
from itertools import pairwise, permutations
from typing import Any

from ..errors import UserError
from ..recipe.runtime.readers.messages import as_list
from ..spec import Spec
from ..tasks import TASKS
from . import names
from .columns import filled_values, holds_chat, sample_values
from .conversations import SPEAKERS, starts_conversation
from .headers import is_numeral
from .source import Source, is_empty
from .statistics import column_stats

_ANSWER = r"(responses?|answers?|outputs?|completions?|reply|summary|messages|conversations?|text)"
# The names of the better and the worse answer, without separators. A name may also have a word for an answer.
_PREFERRED = re.compile(
    rf"{_ANSWER}?(chosen|preferred|accepted|winner|winning){_ANSWER}?"
    rf"|(good|better|best|positive|win){_ANSWER}|{_ANSWER}(good|better|positive|win|[jw])"
)
_REJECTED = re.compile(
    rf"{_ANSWER}?(reject(ed)?|(non|not|dis|un|less)preferred|loser|losing){_ANSWER}?"
    rf"|(bad|worse|worst|negative|lose){_ANSWER}|{_ANSWER}(bad|worse|negative|lose|[kl])"
)
_CANDIDATE = re.compile(rf"({_ANSWER}|humanref)[ab012]")
_JUDGEMENT = re.compile(r"winner.*|.*preference.*|preferred.*|chosen|choice|better.*|labels?")

LABEL_LIST_NAMES = ["labels", "tags", "categories", "classes", "topics", "genres", "emotions", "intents", "label_ids"]
_BINARY = {"0", "1", "0.0", "1.0", "true", "false", "yes", "no"}

CONLL_SUFFIXES = (".conll", ".conllu", ".iob", ".iob2", ".bio")
_ENTITY_TAG = re.compile(r"[BIESLU][-_][\w.$/-]+")
_TOKEN_NAMES = ("tokens", "words", "token", "word", "sentence", "text")
_TAG_NAME = re.compile(r"(.*_)?(ner|tags?|u?pos|slots?|labels?)(_.*)?")


def _name(source: Source, column: str) -> str:
    """A column's own name. That of a list's first item is the list's."""
    return next(key for key in reversed(source.columns[column]) if isinstance(key, str)).lower()


def _writes_text(spec: Spec) -> bool:
    return spec.task != "auto" and TASKS[spec.task].writes_text


def check_preference(source: Source, spec: Spec, given: list[str]) -> tuple[str | None, list[str]]:
    """Refuse a preference file, unless the user chose its columns. Returns its chosen and its rejected columns."""
    texts = {
        column: [names.squeezed(key) for key in keys if isinstance(key, str)]
        for column, keys in source.columns.items()
        if not _is_number_or_flag(source, column)
    }

    def named(pattern: re.Pattern[str]) -> list[str]:
        # A nested column counts where it holds the answer, as chosen.text does and chosen.model does not.
        return [
            column
            for column, (*outer, own) in texts.items()
            if pattern.fullmatch(own) or (outer and pattern.fullmatch(outer[-1]) and re.fullmatch(_ANSWER, own))
        ]

    rejected, chosen = named(_REJECTED), next(iter(named(_PREFERRED)), None)
    if rejected and not chosen and "rejected" in rejected[0].lower():
        chosen = names.first_named([*names.REPLY_NAMES, "messages", "conversations"], list(texts))
    if not (chosen and rejected):
        _check_comparison(source, spec, named(_CANDIDATE))
        return None, []
    choices = {names.normalized(name) for name in [*given, spec.target or ""]}
    is_other_job = given and spec.target is not None and choices.isdisjoint(map(names.normalized, rejected))
    if names.normalized(spec.target or "") not in map(names.normalized, rejected) and (
        names.normalized(chosen) in choices or is_other_job
    ):
        return chosen, rejected
    others = [column for column in texts if column not in (chosen, *rejected)]
    prompt = names.first_named([*names.CHAT_NAMES, *names.TEXT_NAMES, "query"], others)
    is_whole = any(map(starts_conversation, filled_values(source, chosen)))
    setting = f'target = "{chosen}"' if prompt and not is_whole else f'text = "{chosen}"'
    raise UserError(
        f"{source.name} is a preference dataset: it has a better answer in {chosen!r} and a worse one in "
        f"{rejected[0]!r}. Training on preferences, as with DPO, is not supported yet. For supervised fine-tuning of "
        f"a generative model on the better answers alone, set {setting}."
    )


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


def _is_number_or_flag(source: Source, column: str) -> bool:
    values = filled_values(source, column)[:50]
    return all(isinstance(value, int | float) or str(value).lower() in ("0", "1", "true", "false") for value in values)


def _check_comparison(source: Source, spec: Spec, candidates: list[str]) -> None:
    judgements = [column for column in source.columns if _JUDGEMENT.fullmatch(names.squeezed(column))]
    # Two texts and a label are a sentence pair, unless they are two answers.
    if len(candidates) == 2 and judgements and "text" not in candidates[0].lower() and spec.target is None:
        raise UserError(
            f"{source.name} is a preference dataset: {judgements[0]!r} compares the answers in {candidates[0]!r} and "
            f"{candidates[1]!r}. Training on preferences is not supported yet. Copy the better answers into one "
            f'column and train on that, or set task = classification and target = "{judgements[0]}".'
        )


def _multi_label(finding: str, fix: str) -> UserError:
    return UserError(f"{finding}, so this is multi-label data. Multi-label classification is not supported yet. {fix}")


_ONE_LABEL_FIX = (
    "Give each row one label, or train a classifier for each label on a column of 0 and 1. A generative model can "
    "also learn to write the labels, joined as one text: set target, and task = causal_lm or seq2seq."
)


def check_label_columns(source: Source, spec: Spec, target: str | None) -> None:
    """Refuse lists of labels, and a column of 0 and 1 for each label. `target` is the user's or the proposed one."""
    is_open = spec.target is None and not (target and names.last_part(target) in names.TARGET_NAMES)
    if is_open and _writes_text(spec) and target is None:
        return
    for column, keys in source.columns.items():
        own = column.removesuffix(".0")
        is_label_name = _name(source, column) in (*LABEL_LIST_NAMES, *names.CLASS_NAMES)
        is_meant = names.normalized(own) == names.normalized(spec.target or "") or (is_open and is_label_name)
        is_proposed = column == target and spec.target is None
        if not (is_meant or is_proposed):
            continue
        is_labels = is_label_name or (
            not re.fullmatch(_ANSWER, _name(source, column)) and column_stats(source, column).is_categorical
        )
        if keys[-1] == 0 and is_labels and (place := source.survey.longer_lists.get(keys[:-1])):
            raise _multi_label(f"{place}: {own!r} is a list of several labels", _ONE_LABEL_FIX)
        if keys[-1] != 0 and is_labels and any(isinstance(value, list) for value in filled_values(source, column)):
            raise _multi_label(f"{source.name}: {column!r} is a list of labels in some rows", _ONE_LABEL_FIX)
        if column != target and keys[-1] != 0 and is_label_name:  # The target is checked later, on all its rows.
            rows = list(zip(map(str, sample_values(source, keys)), source.survey.places, strict=True))
            check_joined_labels(column, Counter(label for label, _ in rows), dict(reversed(rows)), spec)
    flags = [column for column in source.columns if _is_flag(source, column)] if is_open else []
    if len(flags) > 1 and (target is None or target in flags):
        raise _multi_label(
            f"{source.name} has a yes-or-no column for each of {', '.join(flags[:10])}",
            f'To train a classifier for one of them, set target = "{flags[0]}". If exactly one applies to each row, '
            "put its name in a single column.",
        )


def _is_flag(source: Source, column: str) -> bool:
    filled = filled_values(source, column)
    values = {str(value).strip().lower() for value in filled}
    return len(filled) * 10 >= len(source.sample) and values <= _BINARY and not names.is_metadata(column)


def check_joined_labels(target: str, counts: Counter[str], places: dict[str, str], spec: Spec) -> list[str]:
    """Refuse labels that are joined in one text. If the user asks for them as classes, return a warning instead."""
    if _writes_text(spec) or not (label := _joined_label(names.last_part(target), counts, spec)):
        return []
    finding = f"{places[label]}: {target!r} is {label!r:.60}, which joins several labels"
    if spec.task == "classification" and spec.target:
        return [f"{finding}. Multi-label classification is not supported yet, so each combination is one class."]
    as_classes = f' To train each combination as one class, set task = classification and target = "{target}".'
    raise _multi_label(finding, _ONE_LABEL_FIX + as_classes)


def _joined_label(name: str, counts: Counter[str], spec: Spec) -> str | None:
    """One of the values that join several labels, if the column as a whole is made that way."""
    is_plural, is_label_name = name in LABEL_LIST_NAMES, name in (*LABEL_LIST_NAMES, *names.CLASS_NAMES)
    for separator in ("[", ";", "|", ",", *([" "] if is_plural else [])):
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
        if separator == "[":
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
            return next(iter(joined))
    return None


def _split_label(label: str, separator: str) -> list[str]:
    if separator == "[":
        return list(map(str, _listed(label) or [label]))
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


def _listed(value: Any) -> list[Any]:
    """The items of a list, which a table's cell holds as text."""
    if isinstance(value, list) or (isinstance(value, str) and value.startswith("[") and value.endswith("]")):
        with suppress(ValueError, RecursionError):
            return as_list(value)
    return []


def token_tags_refusal(finding: str) -> UserError:
    return UserError(
        f"{finding}, so this is data for token classification, such as named entities, which is not supported yet. "
        "A generative model can learn to write the entities instead: give each row a text, and an answer that lists "
        "them."
    )


def check_conll(name: str, lines: list[str]) -> None:
    """Refuse a file that has a word and its tags on each line. Such a file may not even read as a table."""
    rows = [line.split() for line in lines if line.strip() and not line.startswith(("# ", "-DOCSTART-"))]
    widths = Counter(map(len, rows))
    width = max(widths, key=widths.__getitem__, default=0)
    is_regular = width > 1 and widths[width] >= 0.9 * len(rows)
    columns = list(zip(*(row for row in rows if len(row) == width), strict=True)) if is_regular else []
    if any(map(_are_entity_tags, columns[1:])) or (columns and name.lower().endswith(CONLL_SUFFIXES)):
        raise token_tags_refusal(f"{name} has a word and its tag on each line, as in the CoNLL format")


def _are_entity_tags(tags: Collection[str]) -> bool:
    """Whether these are tags such as O, B-LOC and I-LOC, or mostly O with tags such as LOC."""
    outside, inside = sum(tag == "O" for tag in tags), sum(bool(_ENTITY_TAG.fullmatch(tag)) for tag in tags)
    is_plain = len(tags) > outside > len(tags) / 2 and all(tag == "O" or len(tag) > 2 for tag in tags)
    return is_plain or (outside > 0 and inside > 0 and outside + inside >= 0.9 * len(tags))


def check_token_tags(source: Source, spec: Spec) -> None:
    """Refuse a tag for each token, or spans, unless the job's target is some other column."""
    if source.is_plain_text or any(holds_chat(source, keys) for keys in source.columns.values()):
        return
    fields = {
        str(keys[0]): [value for value in sample_values(source, keys[:1]) if not is_empty(value)]
        for keys in source.columns.values()
    }
    if not (found := _find_token_tags(fields)):
        return
    field, finding = found
    plain = [name for name, keys in source.columns.items() if keys[0] != field and 0 not in keys]
    is_text = (field,) in source.columns.values()
    if is_text and field.lower() in names.REPLY_NAMES:  # A generative model learns to write the entities.
        return
    if spec.target is None:
        is_other_job = names.first_named(names.TARGET_NAMES, plain) is not None
    elif spec.target:
        is_other_job = (is_text and _writes_text(spec)) or names.normalized(spec.target) in map(names.normalized, plain)
    else:
        is_other_job = bool(plain)
    if not is_other_job:
        raise token_tags_refusal(f"{source.name}: {field!r} {finding}")


def _find_token_tags(fields: dict[str, list[Any]]) -> tuple[str, str] | None:
    lists = {name: [_listed(value) for value in values] for name, values in fields.items()}
    for name, values in fields.items():
        rows = (items or str(value).replace(",", " ").split() for items, value in zip(lists[name], values, strict=True))
        if _are_entity_tags([str(tag) for tags in rows for tag in tags[:100]]):
            return name, "has a tag for each word"
        if any(_has_spans(items or value) for items, value in zip(lists[name], values, strict=True)):
            return name, "marks spans of the text with labels"
    for words, tags in permutations([name for name, rows in lists.items() if any(len(row) > 1 for row in rows)], 2):
        is_aligned = sum(len(a) == len(b) for a, b in zip(lists[words], lists[tags], strict=False))
        is_words = all(isinstance(word, str) and " " not in word for row in lists[words][:20] for word in row)
        is_named = words.lower() in _TOKEN_NAMES or _TAG_NAME.fullmatch(tags.lower())
        if is_words and is_named and is_aligned >= 0.9 * len(lists[words]):
            return tags, f"has a tag for each of the words in {words!r}"
    return None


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
