"""The front end's files, joined, because anywidget takes one module and one style sheet."""

import re
from pathlib import Path

STATIC = Path(__file__).with_name("static")
_IMPORT = re.compile(r'^import \{[^}]*\} from "\./([\w-]+\.js)";\n', re.MULTILINE)


def module(entry: str) -> str:
    """`entry` after the modules that it imports. They share one scope, so their top-level names must differ."""
    joined: dict[str, str] = {}

    def add(name: str) -> None:
        if name not in joined:
            text = (STATIC / name).read_text(encoding="utf-8")
            for imported in _IMPORT.findall(text):
                add(imported)
            joined[name] = _IMPORT.sub("", text)

    add(entry)
    return "\n".join(joined.values())


def styles(*names: str) -> str:
    return "\n".join((STATIC / name).read_text(encoding="utf-8") for name in names)
