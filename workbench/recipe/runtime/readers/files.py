"""From a location to its files."""

from collections.abc import Iterator
from fnmatch import fnmatchcase
from typing import IO, Any

from fsspec import open as open_url
from fsspec import url_to_fs

Dialect = dict[str, Any]
Records = Iterator[tuple[str, dict[str, Any]]]  # Each with its place, for messages.


def list_files(location: str, dialect: Dialect) -> dict[str, Any]:
    """The URLs of a file, a folder or a glob, in order, each with its size and time of change."""
    fs, path = url_to_fs(location)
    if fs.isfile(path):
        return {location: fs.info(path) | {"url": None}}  # A redirect's address may differ on every call.
    found = fs.find(path, detail=True) if fs.isdir(path) else fs.glob(path, detail=True)
    return {
        fs.unstrip_protocol(name): info
        for name, info in sorted(found.items())
        if info["type"] != "directory"
        and name.count("/.") == path.count("/.")  # Hidden folders hold copies, as .ipynb_checkpoints does.
        and fnmatchcase(name.removeprefix(path), dialect.get("files", "*"))
    }


def open_files(location: str, dialect: Dialect, mode: str = "rt") -> Iterator[tuple[str, IO[Any]]]:
    encoding = dialect.get("encoding", "utf-8-sig")
    for url in list_files(location, dialect) or [location]:
        with open_url(url, mode, compression="infer", encoding=encoding, **dialect.get("storage", {})) as file:
            yield url.removeprefix("file://"), file
