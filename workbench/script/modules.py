"""A module of the recipe, as one job's choices leave it: its definitions, and where their names come from."""

import ast
import re
from dataclasses import dataclass, field
from functools import cache, lru_cache
from pathlib import Path

from ..recipe.choices import Choices
from ..syntax import parse
from .specialize import line_span, names_in, specialize

RECIPE = Path(__file__).parent.parent / "recipe"
Import = tuple[str, str]  # The module after `from`, or "" for a plain import; and what is imported.


@dataclass(frozen=True)
class Definition:
    text: str  # With the comments above it.
    uses: list[str]  # The names in it, in order, less those that only annotate.
    annotations: list[str]

    @classmethod
    def of(cls, text: str) -> "Definition":
        tree = parse(text)
        hints = [getattr(node, key, None) for node in ast.walk(tree) for key in ("annotation", "returns")]
        in_hints = {part for hint in hints if hint for part in ast.walk(hint)}
        names = [node for node in ast.walk(tree) if isinstance(node, ast.Name)]
        names.sort(key=lambda node: (node.lineno, node.col_offset))
        return cls(text, [n.id for n in names if n not in in_hints], [n.id for n in names if n in in_hints])


@dataclass
class Module:
    title: str  # The first sentence of its docstring.
    definitions: dict[str, Definition] = field(default_factory=dict)
    aliases: dict[str, str] = field(default_factory=dict)  # A second name for an import. The script uses the first.
    siblings: dict[str, str] = field(default_factory=dict)  # For a name imported from the recipe, its module.
    imports: dict[str, list[Import]] = field(default_factory=dict)  # For a name imported from outside.


@cache
def _source(path: str) -> tuple[str, list[str]]:
    """The module's text, and the choices that it depends on."""
    file = RECIPE.joinpath(*path.split("."))
    text = (file / "__init__.py" if file.is_dir() else file.with_suffix(".py")).read_text(encoding="utf-8")
    return text, sorted(set(re.findall(r"\bchosen\.(\w+)", text)))


def read_module(path: str, choices: Choices) -> Module:
    """`path` is dotted, within the recipe. Jobs that agree on a module's own choices share the work."""
    return _read_module(path, Choices(**{name: getattr(choices, name) for name in _source(path)[1]}))


@lru_cache(maxsize=1024)
def _read_module(path: str, choices: Choices) -> Module:
    source = specialize(_source(path)[0], choices)
    lines, tree = source.splitlines(), parse(source)
    module = Module((ast.get_docstring(tree) or "").split(". ")[0].partition("\n")[0].rstrip("."))
    for node in tree.body:
        match node:
            case ast.ImportFrom(level=level) if level:
                origin = ".".join([*path.split(".")[:-level], node.module or ""])
                module.siblings |= dict.fromkeys((alias.name for alias in node.names), origin)
            case ast.Import() | ast.ImportFrom():
                for alias in node.names:
                    name = alias.asname or alias.name.partition(".")[0]
                    module.imports.setdefault(name, []).append((getattr(node, "module", ""), ast.unparse(alias)))
            case ast.Assign([ast.Name(name)], ast.Name(meant)):
                module.aliases[name] = meant
            case ast.AnnAssign(ast.Name(name), hint, ast.Name(meant)) if "TypeAlias" not in names_in(hint):
                module.aliases[name] = meant
            case (
                ast.FunctionDef(name)
                | ast.ClassDef(name)
                | ast.Assign([ast.Name(name)])
                | ast.AnnAssign(ast.Name(name))
            ):
                module.definitions[name] = Definition.of(_tidy("\n".join(lines[i] for i in line_span(node, lines))))
    return module


def _tidy(text: str) -> str:
    """Where a branch has gone, it may have left two blank lines, or a variable that is returned at once."""
    text = re.sub(r"\n{3,}", "\n\n", text)
    return re.sub(r"\n    (\w+)(?:: \w+)? = (.+)\n    return \1$", r"\n    return \2", text)
