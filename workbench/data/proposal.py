"""The text and target columns that a sample of rows suggests."""

import re
from dataclasses import dataclass
from typing import Literal

from ..errors import UserError
from ..spec import Spec
from . import names
from .columns import find_column, is_chat, sample_values
from .headers import is_numeral
from .source import Source

Kind = Literal["encoder", "decoder", "encoder_decoder"]
_NOT_PROSE = re.compile(r"https?://\S+|\d{4}-\d\d-\d\d\S*( [\d:.+]+)?|[\w-]*\d[\w-]*", re.ASCII)


@dataclass(frozen=True)
class Profile:
    is_chat: bool
    is_numeric: bool
    is_counter: bool  # Rising whole numbers, as in a row's id.
    is_few_valued: bool
    is_prose: bool
    distinct: int
    length: float


def profile(source: Source, column: str) -> Profile:
    values = [value for value in sample_values(source, source.columns[column]) if value not in (None, "")]
    texts = [str(value).strip() for value in values if not isinstance(value, list | dict | bytes)]
    count, distinct = len(texts), len(set(texts))
    length = sum(map(len, texts)) / max(count, 1)
    numeric = sum(map(is_numeral, texts)) > count / 2
    whole = [int(text) for text in texts if text.isdecimal() and len(text) < 19]
    return Profile(
        is_chat=any(map(is_chat, values)),
        is_numeric=numeric,
        is_counter=len(whole) == count == distinct > 2 and whole == sorted(whole),
        is_few_valued=0 < distinct <= min(max(2, count / 2), 100) and length <= 30,
        is_prose=not numeric and sum(not _NOT_PROSE.fullmatch(text) for text in texts) > count / 2,
        distinct=distinct,
        length=length,
    )


def propose_columns(source: Source, spec: Spec, kind: Kind, given: list[str]) -> tuple[list[str], str | None]:
    """`given` are the input columns that the user named, in `text` or in the prompt."""
    if source.is_plain_text:
        return given or ["text"], spec.target or None
    taken = {find_column(source, name) for name in [*given, spec.target] if name}
    free = {name: profile(source, name) for name, keys in source.columns.items() if keys not in taken}
    needs_value = spec.task in ("classification", "regression") or (spec.task == "auto" and kind == "encoder")
    chats = [name for name, column in free.items() if column.is_chat]
    if chats and not given and not spec.target:
        return [names.first_named(["messages", "conversations"], chats) or chats[0]], None
    if source.dialect["reader"] == "aligned":
        return given or ["source"], spec.target or ("target" if spec.target is None and "target" in free else None)
    if not given and spec.target is None and (pair := _language_pair(list(free), spec)):
        return [pair[0]], pair[1]
    if given and any(map(is_chat, sample_values(source, find_column(source, given[0]) or ()))):
        return given, spec.target or None
    free = {name: column for name, column in free.items() if column.distinct and not column.is_chat}
    target = _target(source, free, spec, given, needs_value) if spec.target is None else spec.target or None
    rest = {name: column for name, column in free.items() if name != target}
    return given or _text(source, rest, pair=target is not None), target


def _language_pair(columns: list[str], spec: Spec) -> tuple[str, str] | None:
    """The columns that the language codes name: en_XX and eng_Latn both mean `translation.en` where it exists."""
    codes = [(code or "").lower() for code in (spec.source_language, spec.target_language)]
    first, second = (names.first_named([code, code.split("_")[0], code[:2]], columns) for code in codes)
    return (first, second) if first and second and first != second else None


def _target(source: Source, free: dict[str, Profile], spec: Spec, given: list[str], needs_value: bool) -> str | None:
    usable = [name for name, column in free.items() if not names.is_bookkeeping(name) and not column.is_counter]
    prose = [name for name in usable if free[name].is_prose and not free[name].is_few_valued]
    writes = spec.task in ("seq2seq", "causal_lm")
    preferred = names.NUMBER_NAMES if spec.task == "regression" else names.CLASS_NAMES if needs_value else []
    if writes:
        # A language model on labelled reviews learns the reviews, unless the job was given a prompt to answer.
        preferred = ["target", "target_text", *names.ANSWER_NAMES]
    asks_label = not writes or spec.task == "seq2seq" or bool(spec.prompt)
    named = names.first_named(preferred + (names.TARGET_NAMES if asks_label else []), list(free))
    if named and (given or len(free) > 1):
        return named
    if not given and len(free) < 2:
        return None
    longest = None if given else max(free, key=lambda name: free[name].length)
    values = [name for name in usable if name != longest and not names.is_known(name)]
    classes = [name for name in values if free[name].is_few_valued or name in source.classes]
    varied = [name for name in classes if free[name].distinct > 1]
    numbers = [name for name in values if free[name].is_numeric]
    is_document = names.first_named(names.DOCUMENT_NAMES, given or prose) is not None
    if spec.task == "regression" and numbers:
        return numbers[-1]
    if asks_label and (varied or (classes and len(free) + len(given) == 2)):
        return (varied or classes)[-1]
    if needs_value or (asks_label and not is_document and len(prose) + len(given) < 2):
        short = [name for name in values if free[name].length <= 30]
        return next(reversed(numbers or classes or short), None)
    inputs = given or _text(source, free, pair=False)
    answers = [name for name in prose if name not in inputs]
    if is_document or not answers:
        return None
    return answers[-1] if given or names.is_known(names.last_part(inputs[0])) else prose[-1]


def _text(source: Source, free: dict[str, Profile], pair: bool) -> list[str]:
    columns = list(free)
    for first, second in names.PAIRS if pair else []:
        found = [names.first_named([name], columns) for name in (first, second)]
        if all(found):
            return [name for name in found if name]
    if named := names.first_named(names.TEXT_NAMES, columns):
        return [named]
    prose = [name for name in columns if free[name].is_prose]
    prose = [name for name in prose if not names.is_bookkeeping(name)] or prose
    prose = [name for name in prose if not free[name].is_few_valued] or prose
    prose = prose or [name for name in columns if not free[name].is_numeric]
    if not prose:
        offered = ", ".join(list(source.columns)[:30])
        raise UserError(f"{source.name} has no column that looks like text, among: {offered}. Set text.")
    longest = max(prose, key=lambda name: free[name].length)
    alike = [name for name in prose if free[name].length >= free[longest].length / 3]
    return alike if pair and len(alike) == 2 else [longest]
