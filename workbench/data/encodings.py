"""Finds the text encoding of a split's files. Valid UTF-8 is read as UTF-8, and chardet names any other encoding."""

import codecs
import math
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import partial
from typing import IO

import chardet

from ..errors import UserError
from ..recipe.runtime.readers.files import Dialect, open_files
from .source import Sniffed

HEAD_SIZE = 200_000  # As far as chardet looks.
ESCAPED_BYTE = re.compile("[\udc80-\udcff]")
PIECE_SIZE = 2**20  # A longer line is read in pieces.
# A word or two is too little for chardet, which takes a lone "voilà" for Cyrillic. Some English tips such close calls
# towards cp1252, the most common case. A few lines in another language outweigh it.
ENGLISH = b"This is a line of plain English text that is there with the other lines."


def sniff_encoding(files: list[str], dialect: Dialect, setting: str, max_characters: int | None) -> Sniffed:
    """Find one encoding for all the files. The dialect leaves out UTF-8, because that is the script's default."""
    if setting != "auto":
        try:
            "".encode(setting)  # codecs.lookup alone would accept codecs that are not for text, such as base64.
        except (LookupError, ValueError):
            raise UserError(f"There is no encoding {setting!r}. Set encoding to one such as utf-8 or cp1252.") from None
        return _as_sniffed(codecs.lookup(setting).name, [])
    # These options keep line endings and invalid bytes, so that the text can be turned back into the file's bytes.
    storage = dialect.get("storage", {}) | {"errors": "surrogateescape", "newline": ""}
    places: dict[str, str] = {}  # For each encoding, the first place where it was found.
    warnings, left = list[str](), max_characters or math.inf
    for url in files:
        for name, file in open_files(url, dialect | {"encoding": "utf-8", "storage": storage}) if left > 0 else ():
            evidence = _gather(name, file, left)
            encoding, left = _detect(evidence), left - evidence.characters
            warnings += _warnings(evidence, encoding, is_new=encoding not in places)
            places.setdefault(encoding, name if encoding.startswith("utf") else evidence.invalid_at or name)
    if not any(map(_is_wide, places)):  # Every other encoding reads ASCII correctly.
        places.pop("ascii", None)
    if len(places) > 1:
        found = " and ".join(f"{place} is {encoding}" for encoding, place in places.items())
        raise UserError(f"The files differ in encoding: {found}. Save them all as UTF-8, or set encoding.")
    return _as_sniffed(next(iter(places), "utf-8"), warnings)


def _as_sniffed(encoding: str, warnings: list[str]) -> Sniffed:
    return Sniffed({} if encoding in ("utf-8", "utf-8-sig") else {"encoding": encoding}, warnings=warnings)


def _is_wide(encoding: str) -> bool:
    return encoding.startswith(("utf-16", "utf-32"))


@dataclass
class _Evidence:
    """A file's start, and how many of its lines that are not plain ASCII are valid UTF-8."""

    name: str
    characters: int = 0
    head: bytearray = field(default_factory=bytearray)
    valid: int = 0
    valid_at: str = ""
    invalid: int = 0
    invalid_at: str = ""
    invalid_text: bytearray = field(default_factory=bytearray)  # The first invalid lines.


def _gather(name: str, file: IO[str], max_characters: float) -> _Evidence:
    found, number = _Evidence(name), 1
    for line in iter(partial(file.readline, PIECE_SIZE), ""):
        if found.characters < HEAD_SIZE:
            found.head += line.encode(errors="surrogateescape")
        if not line.isascii() and ESCAPED_BYTE.search(line):
            found.invalid, found.invalid_at = found.invalid + 1, found.invalid_at or f"{name}, line {number}"
            found.invalid_text += line.encode(errors="surrogateescape") * (len(found.invalid_text) < PIECE_SIZE)
        elif not line.isascii():
            found.valid, found.valid_at = found.valid + 1, found.valid_at or f"{name}, line {number}"
        number, found.characters = number + (line[-1] in "\r\n"), found.characters + len(line)
        if found.characters >= max_characters:
            break
    return found


def _detect(found: _Evidence) -> str:
    # Null bytes are valid UTF-8, but suggest UTF-16 or UTF-32, which chardet can only recognize in unbroken bytes.
    has_nulls, encoding = 0 in found.head, ""
    if has_nulls or found.invalid:
        # chardet looks only at the start of its input, so it gets just the text around the bytes that are not ASCII.
        # With more of it, English would drown out a few foreign words. With less, some French is taken for Czech.
        # A word that recurs in many rows would make it sure of a wrong answer, so each one is given once.
        excerpts = re.findall(rb"(?:[ -~]{0,16}[\x80-\xff]+)+[ -~]{0,16}", bytes(found.invalid_text))
        distinct = {re.sub(rb"[ -~]", b"", excerpt): excerpt for excerpt in excerpts}
        answer = chardet.detect(
            found.head if has_nulls else b"\n".join([*distinct.values(), ENGLISH]),
            encoding_era=chardet.EncodingEra.MODERN_WEB,
            # These are rare, and chardet often names them for short texts in the common cp932 and cp1252.
            exclude_encodings=["shift_jis_2004", "cp1257", "cp1258"],
            prefer_superset=True,
            no_match_encoding=None,
        )["encoding"]
        encoding = codecs.lookup(answer).name if answer else ""
    if _is_wide(encoding):
        return encoding
    if not found.invalid:
        return "utf-8" if found.valid else "ascii"
    # A short line in another encoding can be valid UTF-8 by chance, but not as many as a third of the lines.
    if 2 * found.valid >= found.invalid:
        raise UserError(f"{found.invalid_at} is not UTF-8, although other lines are. Fix that line, or set encoding.")
    if not encoding:
        raise UserError(f"{found.invalid_at} is not text in any common encoding. Set encoding or file_format.")
    return encoding


def _warnings(found: _Evidence, encoding: str, is_new: bool) -> Iterator[str]:
    """A guess is shown with a sample of the text that it gives, so that the user can judge it."""
    if is_new and encoding not in ("ascii", "utf-8", "utf-16", "utf-32"):  # The last two have a byte order mark.
        place, data = (found.name, found.head) if _is_wide(encoding) else (found.invalid_at, found.invalid_text)
        line = data.decode(encoding, errors="replace").strip().partition("\n")[0].strip()
        start = next((index for index, character in enumerate(line) if not character.isascii()), 0)
        sample = line[max(start - 30, 0) :][:60]
        yield f"{place} is not UTF-8, and is read as {encoding}: {sample!r}. If that looks wrong, set encoding."
    if found.valid and found.invalid and not _is_wide(encoding):
        yield (
            f"{found.valid_at} looks like UTF-8, but is read as {encoding} like the rest of the file, which may garble "
            f"it (lines affected: {found.valid:,}). If the file mixes two encodings, save all of it as UTF-8."
        )
