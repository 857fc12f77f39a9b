"""The front end's files, concatenated, because anywidget takes a single module and a single style sheet."""

import re
from importlib.resources import files
from importlib.resources.abc import Traversable
from pathlib import Path

STATIC = Path(__file__).with_name("static")
MONITOR_STYLES = ("base.css", "meter.css", "cells.css", "scores.css", "monitor.css")
WORKBENCH_STYLES = (
    "workbench.css", "form.css", "picker.css", "setup.css", "fit.css", "script.css", "runs.css", "results.css"
)  # fmt: skip
_IMPORT = re.compile(r'^import \{[^}]*\} from "\./([\w-]+\.js)";\n', re.MULTILINE)


def library(name: str) -> Traversable:
    """A large library, which a page loads only once it needs it."""
    return {"plotly": files("plotly") / "package_data", "codemirror": STATIC / "libraries"}[name] / f"{name}.min.js"


def module(entry: str) -> str:
    """`entry`, preceded by the modules that it imports. They share one scope, so top-level names must be unique."""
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
