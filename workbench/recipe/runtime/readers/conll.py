"""Files in the CoNLL formats, which have a word and its tags on each line, and a blank line after each sentence."""

import re
from collections.abc import Iterable, Iterator
from itertools import chain, islice

from .delimited import name_cells, split_rows
from .files import Dialect, Records, open_files


def conll_cells(text: str) -> list[str]:
    """Between tabs, a word may contain spaces."""
    cells = (cell.strip(" \r\n") for cell in text.split("\t" if "\t" in text.strip() else " "))
    return [cell.strip("\t") for cell in cells if cell.strip("\t")]


def conll_sentences(lines: Iterable[str], width: int, skip: int = 0) -> Iterator[dict[int, list[str]]]:
    """Each sentence's cells, by line. A line that starts with # may be a word, so only its shape makes it a comment."""
    sentence: dict[int, list[str]] = {}
    for line, text in islice(enumerate(chain(lines, [""]), 1), skip, None):
        cells = conll_cells(text := text.removeprefix("\ufeff"))
        is_field = re.match(r"# (newdoc|newpar|id |.*\S ?= ?\S)", text)
        is_comment = is_field or (len(cells) != width and re.match(r"#(\s|begin|end|.*=)", text))
        if not text.strip() or cells[0] == "-DOCSTART-":
            yield from [sentence] if sentence else []
            sentence = {}
        elif sentence or not is_comment:
            sentence[line] = cells


def read_conll(location: str, dialect: Dialect) -> Records:
    names = dialect["columns"]
    for name, file in open_files(location, dialect):
        for sentence in conll_sentences(file, len(names), dialect.get("skip", 0)):
            for line, cells in sentence.items():
                if len(cells) != len(names):
                    raise ValueError(f"{name}, line {line}: the file has {len(names)} columns, this line {len(cells)}")
            # In CoNLL-U, an id such as 1-2 or 1.1 marks a line that is not one of the sentence's words.
            rows = [cells for cells in sentence.values() if "deprel" not in names or cells[0].isdecimal()]
            columns = {column: [cells[index] for cells in rows] for index, column in enumerate(names)}
            yield f"{name}, line {min(sentence)}", columns


def read_csv_words(location: str, dialect: Dialect) -> Records:
    """A table with a word in each row. A sentence ends where its id changes or, with no ids, at a blank row."""
    for name, file in open_files(location, dialect):
        padded = ((line, [*cells, "", ""] if not any(cells) else cells) for line, cells in split_rows(file, dialect))
        start, last, sentence = "", list[str](), dict[str, list[str]]()
        for place, record in name_cells(name, padded, dialect | {"keep_blank": not dialect["sentence"]}):
            ids, is_blank = [record.pop(column) for column in dialect["sentence"]], not any(record.values())
            if sentence and (ids != last if any(ids) else is_blank):  # Some files give only a first word its id.
                yield start, sentence
                sentence = {}
            start, last = start if sentence else place, ids if any(ids) else last
            for column, cell in () if is_blank else record.items():
                sentence.setdefault(column, []).append(cell)
        yield from [(start, sentence)] if sentence else []
