"""The script's own readers, with each way in which they fail turned into a message."""

import csv
import json
import re
from collections.abc import Iterator
from contextlib import contextmanager

from ..errors import UserError
from ..recipe.reading.files import Dialect, Records, open_files
from ..recipe.reading.rows import READERS
from . import limits
from .source import Found

CURES = {
    "csv": "Mend that line, or set separator, quoting or skip_rows.",
    "json_array": f"Mend it, and keep each item below the limit of {limits.ROW_CHARACTERS:,} characters.",
    "aligned": "Both files must have the same number of lines.",
    "hub": "Check the data set's name, subset and split.",
}


@contextmanager
def explained(name: str, dialect: Dialect) -> Iterator[None]:
    try:
        yield
    except UserError:
        raise
    except UnicodeError:
        encoding = dialect.get("encoding", "utf-8")
        raise UserError(f"{_undecodable_place(name, dialect)} is not {encoding}. Mend it, or set encoding.") from None
    except RecursionError:
        raise UserError(f"{name} is nested deeper than the limit of about 900 levels. Flatten it.") from None
    except json.JSONDecodeError as error:
        raise UserError(f"{name}, line {error.lineno}: not JSON ({error.msg}). Mend it, or set file_format.") from None
    except Exception as error:  # Arrow, openpyxl, the decompressors and each file system have errors of their own.
        reason = str(error.__cause__ or error).strip().rstrip(".") or type(error).__name__
        placed = reason if re.search(r", (line|row) \d+", reason) else f"Cannot read {name}: {reason:.300}"
        cure = CURES.get(dialect.get("reader", ""), "Mend it, or set file_format.")
        cure = "Check your access to it." if isinstance(error, PermissionError) else cure
        raise UserError(f"{placed}. {cure}") from error


def read_records(found: Found, dialect: Dialect) -> Records:
    """File by file, so that a fault that carries no place can still be given one."""
    whole = isinstance(found.location, list) or not found.files
    for location in [found.location] if whole else found.files:
        name = location if isinstance(location, str) else location[0]
        with explained(name, dialect):
            place = f"{name}, line 1"
            try:
                for place, record in READERS[dialect["reader"]](location, dialect):
                    yield place, record
            except csv.Error as error:
                raise ValueError(f"{place}, or the row after it: a quoted field does not end ({error})") from None


def bounded_lines(url: str, dialect: Dialect) -> Iterator[str]:
    """A file's lines, refusing one that is too long before it fills the memory."""
    with explained(url, dialect):
        for name, file in open_files(url, dialect):
            line = 0
            while text := file.readline(limits.ROW_CHARACTERS + 1):
                line += 1
                if len(text) > limits.ROW_CHARACTERS:
                    raise limits.row_too_long(f"{name}, line {line}")
                yield text


def _undecodable_place(url: str, dialect: Dialect) -> str:
    if dialect.get("encoding", "").startswith(("utf-16", "utf-32")):
        return url
    lenient = dialect | {"storage": dialect.get("storage", {}) | {"errors": "surrogateescape"}}
    for name, file in open_files(url, lenient):
        for line, text in enumerate(file, 1):
            if re.search("[\udc80-\udcff]", text):
                return f"{name}, line {line}"
    return url
