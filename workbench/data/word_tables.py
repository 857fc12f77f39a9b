"""Recognizes a CSV file that has a word and its tag in each row, so that several rows make one sentence."""

import csv
import re
from contextlib import suppress
from itertools import islice

from ..recipe.runtime.readers.conll import read_csv_words
from ..recipe.runtime.readers.delimited import read_csv
from ..recipe.runtime.readers.files import Dialect
from . import limits, names
from .conll import are_entity_tags

_SENTENCE_ID = re.compile(r"(sent(ence)?|seq(uence)?|doc(ument)?|file)(#|id|idx|index|no|nr|num|number)?")


def sniff_word_table(name: str, dialect: Dialect, has_words: bool | None) -> Dialect | None:
    """`has_words` says whether the job reads tagged words, or is None where that is still open."""
    with suppress(ValueError, csv.Error):  # The survey of every row reports it.
        records = [record for _, record in islice(read_csv(name, dialect), limits.SAMPLE_ROWS)]
        columns = {column: [record[column] for record in records] for column in (records[0] if records else ())}
        ids = [
            column
            for column, cells in columns.items()
            if _SENTENCE_ID.fullmatch(names.squeezed(column)) and any(cells) and len(set(cells)) <= len(cells) / 2
        ]
        others = {column: cells for column, cells in columns.items() if column not in ids}
        if not others or any(sum(" " in cell for cell in cells) > len(cells) / 10 for cells in others.values()):
            return None
        has_names = has_words and not others.keys().isdisjoint(("word", "words", "token", "tokens"))
        if has_names or (len(others) > 1 and any(map(are_entity_tags, others.values()))):
            grouped = dialect | {"reader": "csv_words", "sentence": ids}
            sentences = list(islice(read_csv_words(name, grouped), 2))
            return grouped if ids or len(sentences) > 1 else None
    return None
