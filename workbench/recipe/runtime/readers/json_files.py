"""JSON Lines, JSON arrays, and tables inside a JSON object."""

import json
import re
from typing import Any

from .files import Dialect, Records, open_files


def as_record(value: Any) -> dict[str, Any]:
    return value if isinstance(value, dict) else {"text": value}


def read_json_lines(location: str, dialect: Dialect) -> Records:
    for name, file in open_files(location, dialect):
        for line, text in enumerate(file, 1):
            try:
                if text.strip():
                    yield f"{name}, line {line}", as_record(json.loads(text))
            except json.JSONDecodeError as error:
                raise ValueError(f"{name}, line {line}: not JSON ({error.msg}, character {error.pos + 1})") from None


def read_json_array(location: str, dialect: Dialect) -> Records:
    """The items of an array, or objects that follow one another, without holding the file in memory."""
    decoder, gap, window = json.JSONDecoder(), re.compile(r"[^\s,]|\Z"), 10_000_000
    for name, file in open_files(location, dialect):
        text = file.read(window)
        opener, closer = ("[", "]") if text.lstrip().startswith("[") else ("", "")
        start, end, line, item = 0, text.index(opener) + len(opener), 1, 0
        while found := gap.search(text, end):
            line, start, item = line + text.count("\n", start, found.start()), found.start(), item + 1
            if len(text) - start < window and (more := file.read(window)):
                text, start, end, item = text[start:] + more, 0, 0, item - 1
                continue
            if found[0] == closer and not text[start + 1 :].strip():
                break
            try:
                value, end = decoder.raw_decode(text, start)
            except json.JSONDecodeError as error:
                line += text.count("\n", start, error.pos)
                raise ValueError(f"{name}, line {line}, item {item}: not JSON ({error.msg})") from None
            yield f"{name}, line {line}, item {item}", as_record(value)


def read_json_document(location: str, dialect: Dialect) -> Records:
    """One object that holds the rows in a field, or one list or mapping a column."""
    for name, file in open_files(location, dialect):
        document = json.load(file)
        if "field" in dialect:
            rows = document[dialect["field"]]
        else:
            columns = [column.values() if isinstance(column, dict) else column for column in document.values()]
            rows = (dict(zip(document, values, strict=True)) for values in zip(*columns, strict=True))
        for item, value in enumerate(rows, 1):
            yield f"{name}, item {item}", as_record(value)
