"""Joins the recipe's modules into one file that holds only what its entry points reach."""

import ast
import re
import sys
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import cache
from itertools import groupby
from pathlib import Path

from ..syntax import parse

RECIPE = Path(__file__).parent.parent / "recipe"
# The script's sections, in order. Each is a folder of the recipe, titled by its docstring.
SECTIONS = ("reading", "encoding", "model", "objective", "devices", "evaluation", "output", "checkpoints")


@dataclass
class Parts:
    """Modules and folders go by their dotted paths within the recipe."""

    chosen: dict[str, str] = field(default_factory=dict)  # For a folder of alternatives, the module to take.
    omitted: set[str] = field(default_factory=set)  # A statement that uses one of these modules is left out.
    entries: dict[str, set[str]] = field(default_factory=dict)  # For a top-level dict, the keys to keep.
    rewritten: dict[str, str] = field(default_factory=dict)  # For a top-level name, the text in its place.


@dataclass
class Module:
    definitions: dict[str, str]  # Each top-level name's text, with the comments above it.
    siblings: dict[str, str]  # A name imported from within the recipe, and the module that it comes from.
    imports: dict[str, list[tuple[str, str]]]  # A name imported from outside, as (module or "", what is imported).


@cache
def read_module(path: str) -> Module:
    source = RECIPE.joinpath(*path.split(".")).with_suffix(".py").read_text(encoding="utf-8")
    lines, module = source.splitlines(), Module({}, {}, defaultdict(list))
    for node in parse(source).body:
        if isinstance(node, ast.ImportFrom) and node.level:
            origin = ".".join([*path.split(".")[: -node.level], node.module or ""])
            module.siblings |= dict.fromkeys((alias.name for alias in node.names), origin)
        elif isinstance(node, ast.Import | ast.ImportFrom):
            for alias in node.names:
                name = alias.asname or alias.name.partition(".")[0]
                module.imports[name].append((getattr(node, "module", ""), ast.unparse(alias)))
        elif name := _defined_name(node):
            module.definitions[name] = "\n".join(lines[index] for index in _line_span(node, lines))
    return module


def _defined_name(node: ast.stmt) -> str:
    match node:
        case ast.FunctionDef(name=name) | ast.ClassDef(name=name):
            return name
        case ast.Assign(targets=[ast.Name(id=name)]) | ast.AnnAssign(target=ast.Name(id=name)):
            return name
    return ""


def _line_span(node: ast.stmt, lines: list[str]) -> range:
    start = min(part.lineno for part in [node, *getattr(node, "decorator_list", [])]) - 1
    while start and lines[start - 1].lstrip().startswith("#"):
        start -= 1
    return range(start, node.end_lineno or node.lineno)


def _names(node: ast.AST) -> list[str]:
    return [part.id for part in ast.walk(node) if isinstance(part, ast.Name)]


@cache
def _tailor(text: str, unwanted: frozenset[str], keys: frozenset[str] | None) -> tuple[str, list[str]]:
    """A definition less its statements that use unwanted names, or its dict's other keys; and the names it uses."""
    tree, lines = parse(text), text.splitlines()
    for node in ast.walk(tree):
        if isinstance(node, ast.Dict) and keys is not None:
            pairs = [(key, value) for key, value in zip(node.keys, node.values, strict=True) if key]
            kept = [f'    "{name}": {ast.unparse(v)},' for k, v in pairs if (name := ast.literal_eval(k)) in keys]
            lines = [*lines[: node.lineno - 1], lines[node.lineno - 1][: node.col_offset + 1], *kept, "}"]
            break
    dropped = {
        index
        for node in ast.walk(tree)
        if isinstance(node, ast.Expr | ast.Assign | ast.AugAssign) and unwanted.intersection(_names(node))
        for index in _line_span(node, lines)
    }
    text = "\n".join(line for index, line in enumerate(lines) if index not in dropped)
    if dropped:  # What is left of `x = f(); drop(x); return x`.
        text = re.sub(r"\n    (\w+) = (.+)\n    return \1$", r"\n    return \2", text)
    return text, _names(parse(text))


class Assembly:
    """The definitions that some entry points reach, each written as `module.name`."""

    def __init__(self, parts: Parts, entry_points: Iterable[str]) -> None:
        self._parts = parts
        self._homes: dict[str, str] = {}
        self._texts: dict[str, str] = {}
        self._uses: dict[str, list[str]] = defaultdict(list)
        self._imports: dict[str, set[str]] = defaultdict(set)
        for entry_point in entry_points:
            self._include(*entry_point.rsplit(".", 1))

    def _include(self, path: str, name: str) -> None:
        if path in self._parts.chosen:
            path = f"{path}.{self._parts.chosen[path]}"
        module = read_module(path)
        if name in module.siblings:
            self._include(module.siblings[name], name)
        for origin, imported in module.imports.get(name, []):
            self._imports[origin].add(imported)
        if name not in module.definitions or self._homes.get(name) == path:
            return
        if self._homes.setdefault(name, path) != path:
            raise AssertionError(f"The recipe defines {name} in both {path} and {self._homes[name]}.")
        unwanted = frozenset(sibling for sibling, origin in module.siblings.items() if origin in self._parts.omitted)
        keys = frozenset(self._parts.entries[name]) if name in self._parts.entries else None
        text, uses = _tailor(self._parts.rewritten.get(name, module.definitions[name]), unwanted, keys)
        for used in uses:
            self._include(path, used)
            if used in module.siblings:
                self._uses[path].append(self._homes[used])
        self._texts[name] = text

    @property
    def settings_read(self) -> set[str]:
        """The fields of Config that the code reads, as `cfg.name` or `something.cfg.name`."""
        return {
            node.attr
            for node in ast.walk(parse("\n".join(self._texts.values())))
            if isinstance(node, ast.Attribute) and "cfg" in (getattr(node.value, key, "") for key in ("id", "attr"))
        }

    @property
    def packages(self) -> set[str]:
        """The top-level packages imported from outside the standard library."""
        names = [*self._imports.get("", ()), *filter(None, self._imports)]
        return {_package(name) for name in names} - sys.stdlib_module_names

    def _modules_in_order(self) -> list[str]:
        """Each right after the modules that it uses."""
        ordered: dict[str, None] = {}

        def visit(path: str) -> None:
            for used in self._uses[path]:
                if used != path and used not in ordered:
                    visit(used)
            ordered[path] = None

        for path in dict.fromkeys(self._homes.values()):
            visit(path)
        return list(ordered)

    def text(self) -> str:
        sections: dict[str, list[str]] = {section: [] for section in ("config", "kinds", *SECTIONS, "main")}
        for path in self._modules_in_order():
            names = [name for name in read_module(path).definitions if self._homes.get(name) == path]
            sections.get(path.partition(".")[0], sections["main"]).extend(self._texts[name] for name in names)
        blocks = [_import_lines(self._imports)]
        for section, texts in sections.items():
            if texts and section not in ("config", "kinds"):
                blocks.append(_banner(section))
            blocks += _join_constants(texts)
        return "\n\n\n".join(blocks) + "\n"


def _join_constants(texts: list[str]) -> list[str]:
    blocks: list[str] = []
    for previous, text in zip(["\n", *texts], texts, strict=False):
        if "\n" in previous or "\n" in text:
            blocks.append(text)
        else:
            blocks[-1] += "\n" + text
    return blocks


def _banner(section: str) -> str:
    file = RECIPE / "main.py" if section == "main" else RECIPE / section / "__init__.py"
    title = (ast.get_docstring(parse(file.read_text(encoding="utf-8"))) or section).partition(".")[0]
    return f"# --- {title} ".ljust(100, "-")


def _package(imported: str) -> str:
    return imported.split()[0].partition(".")[0]


def _import_lines(imports: dict[str, set[str]]) -> str:
    """In isort's order and within the width that ruff assumes, so that the script is clean wherever it goes."""
    groups: dict[bool, list[str]] = {True: [], False: []}
    for imported in sorted(imports.get("", ()), key=str.lower):
        groups[_package(imported) in sys.stdlib_module_names].append(f"import {imported}")
    for origin in sorted(filter(None, imports), key=str.lower):
        names = sorted(imports[origin], key=lambda name: (not name.isupper(), not name[0].isupper(), name.lower()))
        for _, run in groupby(names, key=lambda name: " as " in name and name):  # An alias has a line of its own.
            together = list(run)
            line = f"from {origin} import {', '.join(together)}"
            if len(line) > 88:
                line = "\n".join([f"from {origin} import (", *(f"    {name}," for name in together), ")"])
            groups[_package(origin) in sys.stdlib_module_names].append(line)
    return "\n\n".join(
        ["from __future__ import annotations", *("\n".join(lines) for lines in groups.values() if lines)]
    )
