"""Recognizes a file in a CoNLL format, and finds which of its columns hold the words and the tags."""

import re
from collections import Counter
from collections.abc import Collection, Sequence

from ..recipe.runtime.readers.conll import conll_cells, conll_sentences
from ..recipe.runtime.readers.files import Dialect
from ..recipe.runtime.readers.formats import format_of
from ..spec import Spec
from . import names

HEAD_CHARACTERS = 200_000
CONLLU_COLUMNS = ["id", "tokens", "lemma", "upos", "xpos", "feats", "head", "deprel", "deps", "misc"]
ENTITY_TAG = re.compile(r"[BIESLUM][-_][\w.$/:-]+")
_PHRASES = {"B-NP", "I-NP", "B-VP", "I-VP", "B-PP"}


def are_entity_tags(tags: Collection[str]) -> bool:
    """Whether these are tags such as O, B-LOC and I-LOC, or mostly O with tags such as LOC."""
    outside, inside = sum(tag == "O" for tag in tags), sum(bool(ENTITY_TAG.fullmatch(tag)) for tag in tags)
    is_plain = len(tags) > outside > len(tags) / 2 and all(tag == "O" or len(tag) > 2 for tag in tags)
    return is_plain or (outside > 0 and inside > 0 and outside + inside >= 0.9 * len(tags))


def sniff_conll(name: str, head: str, settings: Spec, has_words: bool | None) -> Dialect | None:
    """`has_words` says whether the job reads tagged words, or is None where that is still open."""
    lines = head[:HEAD_CHARACTERS].split("\n")[: -1 if len(head) > HEAD_CHARACTERS else None]
    skip = 0 if settings.skip_rows == "auto" else settings.skip_rows
    widths = Counter(len(conll_cells(line)) for line in lines[skip:] if line.strip() and not line.startswith("#"))
    width = max(widths, key=widths.__getitem__, default=1)
    start = next((index for index in range(skip, len(lines)) if lines[index].strip()[:1] not in ("", "#")), skip)
    first = conll_cells("".join(lines[start : start + 1]))
    if (len(first) == width and names.names_words_and_tags(first)) if settings.header == "auto" else settings.header:
        skip = start + 1
    sentences = [list(sentence.values()) for sentence in conll_sentences(lines, width, skip)]
    rows = [cells for sentence in sentences for cells in sentence]
    columns = list(zip(*(cells for cells in rows if len(cells) == width), strict=True))
    if not columns:
        return None
    is_named = settings.file_format == "conll" or (settings.file_format == "auto" and format_of(name) == "conll")
    if not is_named and not (settings.file_format == "auto" and _looks_like_conll(sentences, columns, has_words)):
        return None
    return {"reader": "conll", "columns": _column_names(sentences, columns)} | ({"skip": skip} if skip else {})


def _looks_like_conll(
    sentences: list[list[list[str]]], columns: Sequence[Sequence[str]], has_words: bool | None
) -> bool:
    lines, regular = sum(map(len, sentences)), len(columns[0])
    if any(sum(" " in cell for cell in column) > regular / 10 for column in columns):
        return False  # A table with a sentence in each row.
    if len(columns) > 1 and regular >= 0.7 * lines and any(map(are_entity_tags, columns)):
        # A table with a column that numbers the sentences has no blank lines between them.
        return len(sentences) > 1 or (len(columns) == 2 and lines < 200)
    if has_words is False or regular < 0.9 * lines or not 1 < len(sentences) <= lines / 2:
        return False
    if len(columns) == 1:
        return bool(has_words) and sum("," in cell or ";" in cell for cell in columns[0]) < regular / 2
    return len(set(columns[-1])) <= min(regular / 2, 500) and (bool(has_words) or _are_symbols(columns, sentences))


def _are_symbols(columns: Sequence[Sequence[str]], sentences: list[list[list[str]]]) -> bool:
    """Whether these are words with parts of speech or tags by number, and not a poem or a table with a stray blank."""
    vary = sum(len({cells[-1] for cells in sentence}) > 1 for sentence in sentences) > len(sentences) / 2
    are_words = sum(word.isalpha() for word in columns[0]) > len(columns[0]) / 2
    are_tags = all(re.fullmatch(r"[A-Z\d][A-Z\d$_+-]*|[\W_]+|-[A-Z]+-", tag) for tag in columns[-1])
    return vary and are_words and are_tags and len(columns) < 5 and len(sentences) > max(2, len(columns[0]) / 100)


def _column_names(sentences: list[list[list[str]]], columns: Sequence[Sequence[str]]) -> list[str]:
    is_numbered = len(columns) > 2 and all(re.fullmatch(r"[01](-\d+|\.1)?", rows[0][0]) for rows in sentences)
    if is_numbered and len(columns) == len(CONLLU_COLUMNS):
        return CONLLU_COLUMNS
    # A column that counts the words, or that names their sentence or document, is neither of the two.
    is_id = [_is_id(sentences, index) for index in range(len(columns) - 2)]
    first = next((index for index, own in enumerate(is_id) if not own), len(is_id))
    named, free = {0: "id"} if first else {}, range(first, len(columns))
    if len(free) > 1:
        entities = [index for index in free if are_entity_tags(columns[index])]
        # CoNLL-2003 has its phrases before its entities, and GermEval has its nested entities after the outer ones.
        entities = [index for index in entities if _PHRASES.isdisjoint(columns[index])] or entities
        blank = [index for index in free if set(columns[index]) == {"O"}]
        is_chunks = bool(entities) and not _PHRASES.isdisjoint(columns[entities[0]])
        named[next(iter(blank + entities if is_chunks else entities + blank), free[-1])] = "tags"
    named[next(index for index in free if index not in named)] = "tokens"
    return [named.get(index, f"column_{index + 1}") for index in range(len(columns))]


def _is_id(sentences: list[list[list[str]]], index: int) -> bool:
    cells = [[row[index] for row in rows if len(row) > index] for rows in sentences]
    are_numbers = all(re.fullmatch(r"[\d.-]+", cell) for own in cells for cell in own)
    is_constant = all(len(set(own)) == 1 for own in cells) and any(len(own) > 1 for own in cells)
    return are_numbers or (is_constant and not are_entity_tags([cell for own in cells for cell in own]))
