"""Detects the format of a split's files. The result is a dialect: the options that the script's reader needs."""

import re
import zipfile
from collections import deque
from contextlib import suppress
from dataclasses import replace
from itertools import chain, islice

import fsspec

from ..errors import UserError
from ..recipe.runtime.readers.files import open_files
from ..recipe.runtime.readers.formats import data_suffix, format_of
from ..spec import Spec
from . import limits
from .conll import are_entity_tags, sniff_conll
from .delimited import HEAD_LINES, looks_delimited, sniff_delimited
from .encodings import sniff_encoding
from .json_files import sniff_json, starts_as_json
from .records import bounded_lines, explained
from .sheets import sniff_sheet
from .source import Found, Role, Sniffed
from .word_tables import sniff_word_table

SIGNATURES = {b"PAR1": "parquet", b"PK\x03\x04": "xlsx"}
NOT_DATA = {
    b"\xd0\xcf\x11\xe0": "is an old or encrypted Excel file. Save it as an unencrypted .xlsx file or as CSV.",
    b"%PDF": "is a PDF file. Save its text as .txt.",
    b"\x1f\x8b": "is compressed with gzip. Add .gz to its name.",
    b"\x28\xb5\x2f\xfd": "is compressed with Zstandard. Add .zst to its name and install zstandard, or unpack it.",
    b"\xff\xff\xff\xff": "is an Arrow file. Give the path of the folder that save_to_disk wrote.",
    b"version https://git-lfs": "is a Git LFS pointer. Run `git lfs pull`.",
    b"<!DOCTYPE html": "is a web page. Give the URL of the raw file.",
    b"<!doctype html": "is a web page. Give the URL of the raw file.",
}
# When only the first rows are used, this generous estimate sets how much of the files is checked for its encoding.
CHARACTERS_PER_ROW = 10_000


def sniff(
    found: Found, settings: Spec, role: Role, wanted: frozenset[str], limit: int | None, has_words: bool | None
) -> Sniffed:
    """`wanted` holds the normalized names of the columns that the job asks for. A row that has them is a header."""
    if "reader" in found.dialect:
        return Sniffed(found.dialect)
    name = found.files[0]
    with explained(name, found.dialect):
        for url in found.files:
            _check_archive(url)
        start = b"".join(file.read(600) for _, file in open_files(name, found.dialect, "rb"))
        binary = _binary_format(name, start) if settings.file_format == "auto" else settings.file_format
        if binary in ("parquet", "xlsx") and isinstance(found.location, list):
            raise _not_aligned_text(name)
        if binary == "parquet":
            return Sniffed(found.dialect | {"reader": "parquet"})
        if binary == "xlsx":
            return sniff_sheet(name, found.dialect, settings, wanted, role)
        is_whole = limit is None or isinstance(found.location, list)
        max_characters = None if is_whole else max(limit or 0, limits.SAMPLE_ROWS) * CHARACTERS_PER_ROW
        encoding = sniff_encoding(found.files, found.dialect, settings.encoding, max_characters)
        if role != "train" and settings.encoding != "auto":
            with suppress(UserError):  # The training file's legacy encoding would garble a file that is Unicode.
                own = sniff_encoding(found.files, found.dialect, "auto", max_characters)
                encoding = own if own.dialect.get("encoding", "utf-8").startswith("utf") else encoding
    found = replace(found, dialect=found.dialect | encoding.dialect)
    with explained(name, found.dialect):
        text = _sniff_text(found, settings, role, wanted, limit, has_words)
    return Sniffed(text.dialect, text.header, encoding.warnings + text.warnings, text.unread)


def _not_aligned_text(name: str) -> UserError:
    return UserError(
        f"A list of two files must name two line-aligned text files, but {name} is not plain text. "
        "To read several shards, use a glob pattern."
    )


def _check_archive(url: str) -> None:
    """Reject a zip file with several members, because fsspec would read the first and silently ignore the rest."""
    if url.lower().endswith(".zip"):
        with fsspec.open(url) as file:
            members = [name for name in zipfile.ZipFile(file).namelist() if not name.startswith("__MACOSX")]
        if len(members) != 1:
            raise UserError(f"{url} holds {len(members)} files. Unpack it, and give the file or folder to use.")


def _binary_format(name: str, start: bytes) -> str | None:
    if start[257:262] == b"ustar":
        raise UserError(f"{name} is a tar archive. Unpack it, and give the file or folder to use.")
    for signature, reason in NOT_DATA.items():
        if start.startswith(signature):
            raise UserError(f"{name} {reason}")
    if start and data_suffix(name).lower() in (".parquet", ".xlsx") and start[:4] not in SIGNATURES:
        raise UserError(f"{name} is not in the format that its extension says. Export it again, or set file_format.")
    return SIGNATURES.get(start[:4])


def _sniff_text(
    found: Found, settings: Spec, role: Role, wanted: frozenset[str], limit: int | None, has_words: bool | None
) -> Sniffed:
    name, dialect = found.files[0], found.dialect
    head = "".join(file.read(limits.ROW_CHARACTERS + 1) for _, file in open_files(name, dialect))
    if not head.strip():
        raise UserError(f"{name} is empty. Export it again, or choose another file.")
    if head[:2000].count("\0") > len(head[:2000]) / 10:
        raise UserError(f"{name} is not text. Set file_format or encoding, or export it as CSV, JSON or Parquet.")
    kind = settings.file_format if settings.file_format != "auto" else _text_format(name, head, settings, wanted)
    may_have_words = (role == "train" or has_words) and kind != "json" and not isinstance(found.location, list)
    if may_have_words and (conll := sniff_conll(name, head, settings, has_words)):
        sniffed = Sniffed(dialect | conll)
    elif isinstance(found.location, list):
        if kind != "text" and format_of(name) in ("csv", "json"):
            raise _not_aligned_text(name)
        sniffed = Sniffed(dialect | {"reader": "aligned"})
    elif kind == "csv":
        sniffed = sniff_delimited(found.files, dialect, settings, wanted, limit)
        if may_have_words and (grouped := sniff_word_table(name, sniffed.dialect, has_words)):
            return replace(sniffed, dialect=grouped)
    else:
        sniffed = sniff_json(name, head, dialect, role) if kind == "json" else Sniffed(dialect | {"reader": "lines"})
    if sniffed.dialect["reader"] in ("lines", "aligned", "json_lines", "conll"):
        lines = chain.from_iterable(bounded_lines(url, dialect) for url in found.files)
        deque(islice(lines, limit), maxlen=0)
    return sniffed


def _text_format(name: str, head: str, settings: Spec, wanted: frozenset[str]) -> str:
    by_name = format_of(name)
    if by_name == "json" or starts_as_json(head):
        return "json"
    if by_name == "csv" or settings.separator != "auto" or looks_delimited(head.split("\n")[:HEAD_LINES], wanted):
        return "csv"
    tags = [re.sub(r"^\S+[,;]", "", line) for line in head[:10_000].splitlines() if re.fullmatch(r"\S+[,;]\S+", line)]
    return "csv" if len(tags) > head.count("\n", 0, 10_000) / 2 and are_entity_tags(tags) else "text"
