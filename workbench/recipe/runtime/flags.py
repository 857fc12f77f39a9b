"""The command line. Every field of Config is a flag, which either takes effect or is refused."""

import argparse
import contextlib
import inspect
import io
import json
import operator
import sys
from collections.abc import Iterator
from dataclasses import asdict, fields
from tokenize import COMMENT, NAME, generate_tokens
from typing import Any

from ..job.config import Config
from .flag_rules import conflicting_flags

# The values that this script has the code for, and the bounds of numbers. The assembler writes the job's own.
CHOICES: dict[str, list[str]] = {}
BOUNDS: dict[str, dict[str, float]] = {}


def flag_help() -> dict[str, str]:
    """Each field's comment, which stands after it or on the line above it."""
    described, above, current = {}, "", ""
    for token in generate_tokens(io.StringIO(inspect.getsource(Config)).readline):
        if token.type == NAME and token.start[1] == 4:
            current, described[token.string], above = token.string, above, ""
        elif token.type == COMMENT and token.start[1] == 4:
            above += token.string.lstrip("#")
        elif token.type == COMMENT:
            described[current] = token.string.lstrip("#")
    return described


def invalid_values(values: dict[str, Any], given: set[str]) -> Iterator[str]:
    json_types = {"str", "int", "float", "bool", "list", "dict", "None"}
    for setting in fields(Config):
        name, value, flag = setting.name, values[setting.name], "--" + setting.name.replace("_", "-")
        types = {part.partition("[")[0] for part in str(setting.type).split(" | ")}
        found = {"None"} if value is None else {"int", "float"} if type(value) is int else {type(value).__name__}
        if name in given and types <= json_types and not found & types:
            yield f"{flag} takes {setting.type}, written as JSON, not {value!r}."
        if name in CHOICES and value not in CHOICES[name]:
            yield f"This script has the code for {name} {' or '.join(CHOICES[name])} only. Export it again for others."
        for test, bound in BOUNDS.get(name, {}).items() if isinstance(value, int | float) else ():
            if not getattr(operator, test)(value, bound):
                words = {"gt": "above", "ge": "at least", "lt": "below", "le": "at most"}[test]
                yield f"{flag} must be {words} {bound}, not {value}."


def parse_flags() -> tuple[Config, set[str]]:
    """The settings, and the names of those that were given as flags."""
    defaults, described = asdict(Config()), dict[str, str]()
    with contextlib.suppress(OSError, TypeError):  # The source may be out of reach.
        described = flag_help() if {"-h", "--help"} & set(sys.argv) else {}
    # With abbreviations, --lr would silently stand for --lr-decay.
    parser = argparse.ArgumentParser(
        usage="%(prog)s [--FLAG VALUE ...]",
        description=__doc__,
        epilog="Numbers, lists, tables, true, false and null are written as JSON.",
        formatter_class=argparse.RawDescriptionHelpFormatter,
        argument_default=argparse.SUPPRESS,
        allow_abbrev=False,
    )
    for setting in fields(Config):
        name, default = setting.name, defaults[setting.name]
        is_text = isinstance(default, str) or str(setting.type) == "str | None"
        options: dict[str, Any] = {"nargs": "?", "const": True} if isinstance(default, bool) else {}
        choices = f" One of: {', '.join(CHOICES[name])}." if name in CHOICES else ""
        options["help"] = f"{described.get(name, '')}{choices} Default: {default!r:.80}".replace("%", "%%")
        options["metavar"] = "TEXT" if is_text else "JSON"
        parser.add_argument("--" + name.replace("_", "-"), type=str if is_text else json.loads, **options)
    given = vars(parser.parse_args())
    values = defaults | given
    if "model" in given and "tokenizer" not in given and defaults.get("tokenizer") == defaults["model"]:
        values["tokenizer"] = values["model"]  # The script uses the model's own.
    for message in invalid_values(values, set(given)):
        parser.error(message)
    cfg = Config(**values)
    for message in conflicting_flags(cfg, set(given)):
        parser.error(message)
    return cfg, set(given)
