"""Finds the names of labels and tags that the data gives by number."""

import json
import os
import re
from collections import Counter
from contextlib import suppress

import fsspec

from ..errors import UserError
from ..recipe.runtime.readers.files import open_files
from ..recipe.runtime.readers.values import as_text
from .encodings import sniff_encoding
from .facts import NAMES_FILES
from .locations import locate
from .records import explained
from .source import Source


def given_names(setting: list[str]) -> list[str]:
    """The names in `label_names`. A single one is that of a file."""
    if len(setting) == 1:
        if "://" not in setting[0] and not os.path.isfile(os.path.expanduser(setting[0])):  # noqa: PTH111, PTH113
            raise UserError(f"{setting[0]}: no such file. Set label_names to a file of names, or to all the names.")
        return read_names(setting[0])
    return _checked([as_text(name).strip() for name in setting], "label_names")


def file_beside(source: Source) -> str | None:
    """A file such as labels.txt in the data's folder."""
    if not source.found.files or source.found.files[0].startswith("http"):
        return None
    folder = source.found.files[0].rpartition("/")[0]
    with suppress(OSError):
        for name in NAMES_FILES:
            fs, path = fsspec.url_to_fs(url := f"{folder}/{name}")
            if url not in source.found.files and fs.isfile(path):
                return url
    return None


def read_names(location: str) -> list[str]:
    """A name on each line, with or without its number, or JSON: a list, an `id2label` or a `label2id`."""
    found = locate(location, "train")
    with explained(location, found.dialect):
        dialect = found.dialect | sniff_encoding(found.files, found.dialect, "auto", None).dialect
        text = as_text("".join(file.read() for _, file in open_files(found.files[0], dialect))).strip()
        document = json.loads(text) if re.match(r'[\[{]\s*"', text) else None
    if isinstance(document, list):
        return _checked(list(map(str, document)), location)
    if document:
        lines = [f"{key}\t{value}" for key, value in document.get("id2label", document).items()]
    else:
        lines = [line.strip() for line in text.splitlines() if line.strip()]
    for pattern in (r"(?P<number>\d+)\s*[\s,;:=]\s*(?P<name>.+)", r"(?P<name>.+?)\s*[\s,;:=]\s*(?P<number>\d+)"):
        numbered = {int(match["number"]): match["name"] for line in lines if (match := re.fullmatch(pattern, line))}
        if sorted(numbered) == list(range(len(lines))):
            return _checked([numbered[number] for number in range(len(lines))], location)
    if document:
        raise UserError(f"{location} does not number its names from 0. List them in order, with one on each line.")
    return _checked(lines, location)


def _checked(names: list[str], origin: str) -> list[str]:
    if repeated := [name for name, count in Counter(names).items() if count > 1]:
        raise UserError(f"{origin} has the name {repeated[0]!r} more than once. Give each label its own name.")
    if len(names) < 2 or not all(names):
        raise UserError(f"{origin} must have at least two names, and none may be empty. A file has one on each line.")
    return names
