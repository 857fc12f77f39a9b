"""Runs the script's own readers, and turns each of their errors into a message for the user."""

import csv
import json
import re
from collections.abc import Iterator
from contextlib import contextmanager

from ..errors import UserError
from ..recipe.runtime.readers.files import Dialect, Records, open_files
from ..recipe.runtime.readers.rows import READERS
from . import limits
from .source import Found

FIXES = {
    "csv": "Fix that line, or set separator, quoting or skip_rows.",
    "csv_words": "Fix that line, or set separator, quoting or skip_rows.",
    "json_array": f"Fix the file, and keep each item below the limit of {limits.ROW_CHARACTERS:,} characters.",
    "conll": "Give each line a word and its tags, and put a blank line after each sentence.",
    "aligned": "Both files must have the same number of lines.",
    "hub": "Check the dataset's name, subset and split.",
}


@contextmanager
def explained(name: str, dialect: Dialect) -> Iterator[None]:
    try:
        yield
    except UserError:
        raise
    except UnicodeError:
        encoding = dialect.get("encoding", "utf-8")
        raise UserError(
            f"{_undecodable_place(name, dialect)} is not valid {encoding}. Fix it, or set encoding."
        ) from None
    except RecursionError:
        raise UserError(f"{name} is nested deeper than the limit of about 900 levels. Flatten it.") from None
    except json.JSONDecodeError as error:
        place = f"{name}, line {error.lineno}"
        raise UserError(f"{place} is not valid JSON ({error.msg}). Fix it, or set file_format.") from None
    except Exception as error:  # Arrow, openpyxl, the decompressors and each file system raise their own errors.
        reason = str(error.__cause__ or error).strip().rstrip(".") or type(error).__name__
        placed = reason if re.search(r", (line|row) \d+", reason) else f"Cannot read {name}: {reason:.300}"
        fix = FIXES.get(dialect.get("reader", ""), "Fix the file, or set file_format.")
        fix = "Check that you have permission to read it." if isinstance(error, PermissionError) else fix
        raise UserError(f"{placed}. {fix}") from error


def read_records(found: Found, dialect: Dialect) -> Records:
    """Read one file at a time, so that an error that names no file can still be traced to one."""
    whole = isinstance(found.location, list) or not found.files
    for location in [found.location] if whole else found.files:
        name = location if isinstance(location, str) else location[0]
        with explained(name, dialect):
            place = f"{name}, line 1"
            try:
                for place, record in READERS[dialect["reader"]](location, dialect):
                    yield place, record
            except csv.Error as error:
                raise ValueError(f"{place}, or the row after it: a quoted field is not closed ({error})") from None


def bounded_lines(url: str, dialect: Dialect) -> Iterator[str]:
    """Yield a file's lines. A line that is too long is rejected before it can fill the memory."""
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
