"""A script's import lines."""

import sys
from collections.abc import Iterable
from itertools import groupby

from .modules import Import

WIDTH = 88  # What ruff assumes, so that the script is clean wherever it goes.


def package_of(imported: Import) -> str:
    return (imported[0] or imported[1]).split()[0].partition(".")[0]


def import_lines(imports: Iterable[Import]) -> str:
    """In isort's order."""
    ordered = sorted(imports, key=lambda imported: (imported[0].lower(), imported[0]))
    groups: dict[bool, list[str]] = {True: [], False: []}
    for origin, members in groupby(ordered, key=lambda imported: imported[0]):
        names = [name for _, name in members]
        if not origin:
            for name in sorted(names, key=str.lower):
                groups[package_of(("", name)) in sys.stdlib_module_names].append(f"import {name}")
            continue
        names.sort(key=lambda name: (not name.isupper(), not name[0].isupper(), name.lower()))
        for _, run in groupby(names, key=lambda name: " as " in name and name):  # An alias has a line of its own.
            together = list(run)
            line = f"from {origin} import {', '.join(together)}"
            if len(line) > WIDTH:
                line = "\n".join([f"from {origin} import (", *(f"    {name}," for name in together), ")"])
            groups[package_of((origin, "")) in sys.stdlib_module_names].append(line)
    return "\n\n".join("\n".join(lines) for lines in groups.values() if lines)
