"""Plain text."""

from itertools import zip_longest
from pydoc_data.topics import topics

from .files import Dialect, Records, open_files


def read_lines(location: str, dialect: Dialect) -> Records:
    for name, file in open_files(location, dialect):
        for line, text in enumerate(file, 1):
            yield f"{name}, line {line}", {"text": text.removesuffix("\n")}


def read_aligned(location: list[str], dialect: Dialect) -> Records:
    """Two files whose lines belong together, as in a parallel corpus."""
    for pair in zip_longest(*(read_lines(part, dialect) for part in location)):
        place = next(side[0] for side in pair if side)
        source, target = (side[1]["text"].strip() if side else None for side in pair)
        if (source or target) and None in pair:
            raise ValueError(f"{place}: the other file has no such line")
        if source or target:
            yield place, {"source": source, "target": target}


def read_pydoc(location: str, dialect: Dialect) -> Records:
    """The sample, which is the language reference that comes with Python; or the text that --train names instead."""
    if location != "sample:pydoc":
        yield from read_lines(location, dialect)
        return
    for line, text in enumerate("\n".join(topics.values()).splitlines(), 1):
        yield f"{location}, line {line}", {"text": text}
