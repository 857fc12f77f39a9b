"""The text encoding of files."""

import codecs
import re
from collections.abc import Iterator
from typing import IO, Any

import charset_normalizer

from ..errors import UserError
from ..recipe.reading.files import Dialect, open_files
from .source import Sniffed

CHUNK_BYTES = 2**20
# UTF-32's little-endian mark starts with UTF-16's, so it is tried first.
MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}
LEGACY = ["cp1252", "cp1250", "cp1251", "cp1253", "cp1254", "cp1255", "cp1256", "cp932", "gb18030", "cp949", "big5"]


def sniff_encoding(files: list[str], dialect: Dialect, setting: str, max_bytes: int | None) -> Sniffed:
    """One encoding for all the files. UTF-8, the script's default, is left out of the dialect."""
    if setting != "auto":
        try:
            "".encode(setting)
            name = codecs.lookup(setting).name
        except (LookupError, ValueError):
            raise UserError(f"There is no encoding {setting!r}. Set encoding to one such as utf-8 or cp1252.") from None
        return Sniffed({} if name in ("utf-8", "utf-8-sig") else {"encoding": name})
    needs: dict[str, str] = {}  # By encoding, the first place that needs it.
    warnings = []
    for url in files:
        for name, file in open_files(url, dialect, "rb"):
            encoding, place, example, size = _judge(name, file, max_bytes)
            if example and encoding not in needs:
                warnings.append(f"{place} is not UTF-8 and is read as {encoding}: {example!r}. If wrong, set encoding.")
            needs.setdefault(encoding, place)
            max_bytes = None if max_bytes is None else max_bytes - size
        if max_bytes is not None and max_bytes <= 0:
            break
    if not any(name.startswith(("utf-16", "utf-32")) for name in needs):
        needs.pop("ascii", None)
    if len(needs) > 1:
        places = " and ".join(f"{place} is {encoding}" for encoding, place in needs.items())
        raise UserError(f"The files differ in encoding: {places}. Save them all as UTF-8, or set encoding.")
    encoding = next(iter(needs), "utf-8")
    return Sniffed({} if encoding == "utf-8" else {"encoding": encoding}, warnings=warnings)


def _chunks(file: IO[Any]) -> Iterator[bytes]:
    while chunk := file.read(CHUNK_BYTES):
        yield chunk


def _judge(name: str, file: IO[Any], max_bytes: int | None) -> tuple[str, str, str, int]:
    """The encoding, the place that shows it, an example where it is a guess, and the bytes read."""
    decoder, encoding, line, size = codecs.getincrementaldecoder("utf-8")(), "ascii", 1, 0
    for chunk in _chunks(file):
        if size == 0 and (wide := _wide_encoding(chunk)):
            return wide, name, "", len(chunk)
        try:
            encoding = encoding if decoder.decode(chunk).isascii() else "utf-8"
        except UnicodeDecodeError as error:
            place = f"{name}, line {line + error.object.count(10, 0, error.start)}"
            guess, example = _guess(place, error.object, after_utf8=encoding == "utf-8")
            return guess, place, example, size + len(chunk)
        line, size = line + chunk.count(b"\n"), size + len(chunk)
        if max_bytes is not None and size >= max_bytes:
            return encoding, name, "", size
    if pending := decoder.getstate()[0]:
        guess, example = _guess(f"{name}, line {line}", pending, after_utf8=encoding == "utf-8")
        return guess, f"{name}, line {line}", example, size
    return encoding, name, "", size


def _wide_encoding(head: bytes) -> str | None:
    if marked := next((name for mark, name in MARKS.items() if head.startswith(mark)), None):
        return marked
    even, odd = head[0:2000:2].count(0), head[1:2000:2].count(0)
    if max(even, odd) > len(head[:2000]) / 8 and min(even, odd) < max(even, odd) / 8:
        return "utf-16-le" if odd > even else "utf-16-be"
    return None


def _guess(place: str, data: bytes, after_utf8: bool) -> tuple[str, str]:
    lines = data.splitlines()[: -1 if len(data) >= CHUNK_BYTES else None]  # A chunk may end inside a character.
    lines = [line for line in lines if not line.isascii()] or [data]
    valid = sum(line.decode(errors="ignore").encode() == line for line in lines)
    if after_utf8 or valid >= len(lines) / 3:
        raise UserError(f"{place} is not UTF-8, though other lines are. Mend that line, or set encoding.")
    evidence = b"\n".join(lines[:500])
    matches = charset_normalizer.from_bytes(evidence, cp_isolation=LEGACY)
    best = matches.best()
    # The library judges a few Western words poorly. They show as single accented letters among plain ones.
    western = evidence.decode("cp1252", errors="replace")
    odd = re.search(r"\ufffd|[^\x00-\x7f]{4}|[a-z][³¹¿£¥œŸ¾¼][a-z]|[a-zA-Z][ðþýÐÞÝ]", western.replace("œu", "oeu"))
    encoding = "cp1252" if not odd and (len(evidence) < 2000 or "cp1252" in _near_best(matches)) else None
    encoding = encoding or (best.encoding if best else None)
    if encoding is None:
        raise UserError(f"{place} is not text in any common encoding. Set encoding, or file_format.")
    return encoding, lines[0].decode(encoding, errors="replace")[:60]


def _near_best(matches: charset_normalizer.CharsetMatches) -> set[str]:
    best = matches.best()
    near = [match for match in matches if best and match.coherence >= best.coherence - 0.05]
    return {name for match in near for name in match.could_be_from_charset} if best else {"cp1252"}
