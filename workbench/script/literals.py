"""The one way by which a user's values enter a script: as literals."""

import ast
from typing import Any

from ..spec import Spec
from ..syntax import parse
from .assemble import read_module

WIDTH = 116
# For the settings that the workbench derives, and that are no keys of Spec.
DERIVED = {
    "out": "The folder for events, the model and predictions.",
    "resume": "Go on from the newest checkpoint, if there is one.",
    "dialects": "How each file is read.",
    "labels": "The names of the head's outputs.",
    "fixed_length": "Give every pass one shape, so that it is compiled only for that.",
    "recomputed_share": "The share of the blocks that are run again in the backward pass, to save memory.",
    "length_multiple": "Pad a pass to a multiple of this many tokens, as fused attention prefers.",
    "lane_length": "Short rows are packed end to end into lanes of this many tokens.",
    "lanes_per_row": "A pass holds this many lanes for each row of the micro-batch.",
}


def literal(value: Any, indent: int = 0, used: int = 0) -> str:
    """Python source for plain data: on one line where it fits after `used` columns, else an item a line."""
    if isinstance(value, str):
        # ascii() escapes every control character, and look-alikes and direction marks too.
        body = "".join('\\"' if letter == '"' else ascii(letter)[1:-1] for letter in value)
        return f'"{body}"'
    if isinstance(value, dict):
        keys = [literal(key) + ": " for key in value]
        items = [
            key + literal(item, indent + 4, indent + 4 + len(key))
            for key, item in zip(keys, value.values(), strict=True)
        ]
        opening, closing = "{}"
    elif isinstance(value, list | tuple):
        items = [literal(item, indent + 4, indent + 4) for item in value]
        opening, closing = "[]"
    else:
        return repr(value)
    flat = opening + ", ".join(items) + closing
    if "\n" not in flat and used + len(flat) <= WIDTH:
        return flat
    return "\n".join([opening, *(f"{' ' * (indent + 4)}{item}," for item in items), " " * indent + closing])


def config_class(values: dict[str, Any], wanted: set[str]) -> str:
    """The recipe's Config with only the wanted fields, and `values` as their defaults."""
    lines = ["@dataclass(frozen=True)", "class Config:"]
    for node in ast.walk(parse(read_module("config").definitions["Config"])):
        if not isinstance(node, ast.AnnAssign) or (name := ast.unparse(node.target)) not in wanted:
            continue
        head, value = f"    {name}: {ast.unparse(node.annotation)} = ", values[name]
        if not isinstance(value, dict | list):
            line = head + literal(value)
        elif not value:
            line = f"{head}field(default_factory={type(value).__name__})"
        elif "\n" not in (flat := literal(value, used=len(head) + 31)):
            line = f"{head}field(default_factory=lambda: {flat})"
        else:
            line = f"{head}field(\n        default_factory=lambda: {literal(value, 8, 32)}\n    )"
        lines += _with_help(line, name)
    return "\n".join(lines)


def _with_help(line: str, name: str) -> list[str]:
    described = DERIVED.get(name) or Spec.model_fields[name].description or ""
    comment = "# " + described.split(". ")[0].rstrip(".") + "."  # The rest tells of `auto`, which is settled by now.
    fits = "\n" not in line and len(line) + len(comment) + 2 <= WIDTH
    return [f"{line}  {comment}"] if fits else [f"    {comment}", line]
