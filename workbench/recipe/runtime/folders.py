"""Folders that are either complete or absent, whenever the process or the machine dies."""

import contextlib
import os
import shutil
from pathlib import Path


def discard(folder: Path) -> None:
    """The folder is renamed first, so that a half-deleted one never has its name."""
    old = folder.with_suffix(".old")
    shutil.rmtree(old, ignore_errors=True)
    if folder.exists():
        shutil.rmtree(folder.rename(old), ignore_errors=True)


def publish(draft: Path) -> None:
    """NAME.partial takes the place of NAME, once it is really on the disk."""
    for path in filter(Path.is_file, draft.rglob("*")):
        with path.open("rb+") as file:
            os.fsync(file)
    discard(draft.with_suffix(""))
    draft.rename(draft.with_suffix(""))
    with contextlib.suppress(OSError):  # Not every system can flush a folder.
        parent = os.open(draft.parent, os.O_RDONLY)
        try:
            os.fsync(parent)
        finally:
            os.close(parent)


def link_tree(source: Path, target: Path) -> None:
    """A copy that takes no room, where the file system has hard links."""

    def link(file: str, name: str) -> None:
        with contextlib.suppress(OSError):
            return os.link(file, name)
        shutil.copyfile(file, name)

    shutil.copytree(source, target, copy_function=link)
