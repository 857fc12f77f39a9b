"""A grid of settings: from typed text to values, and from values to specs."""

import itertools
import math
import re
from collections.abc import Iterable, Mapping
from typing import Any

from ...errors import UserError
from ...spec import Spec, with_settings

# Each queued run has a small supervisor process.
MAX_RUNS = 500
_QUOTED = re.compile(r"""\s*("(\\.|[^"\\])*"|'[^']*')""")


def parse_grid(axes: Iterable[str]) -> dict[str, list[Any]]:
    """Each axis is `key=a,b`, and each value is read as `--set` reads it."""
    grid = {}
    for axis in axes:
        key, equals, values = (part.strip() for part in axis.partition("="))
        if not equals or not values:
            raise UserError(f"{axis!r} has no values. Write it as key=a,b.")
        if key in grid:
            raise UserError(f"The grid names {key} twice. Give all its values at once: {key}=a,b,c.")
        grid[key] = [_value(key, text.strip()) for text in _split(values)]
    return grid


def _value(key: str, text: str) -> Any:
    name, _, entry = key.partition(".")
    value = getattr(with_settings(Spec(), [f"{key}={text}"]), name)
    return value[entry] if entry else value


def _split(text: str) -> list[str]:
    """Split at the commas that are outside brackets and quotes. An apostrophe inside a word opens no quote."""
    pieces, start, position, depth = [], 0, 0, 0
    while position < len(text):
        if (depth or position == start) and (quoted := _QUOTED.match(text, position)):
            position = quoted.end()
            continue
        depth = max(depth + (text[position] in "[{") - (text[position] in "]}"), 0)
        if text[position] == "," and not depth:
            pieces.append(text[start:position])
            start = position + 1
        position += 1
    return [*pieces, text[start:]]


def expand(spec: Spec, grid: Mapping[str, Iterable[Any]]) -> list[Spec]:
    """Every combination, once, with the last key changing fastest."""
    if not isinstance(grid, Mapping) or not grid:
        raise UserError("The grid is empty. Give at least one key with its values, as in seed=0,1.")
    axes = {}
    for key, values in grid.items():
        axes[key] = list(values) if isinstance(values, Iterable) and not isinstance(values, str | Mapping) else []
        if not axes[key]:
            raise UserError(f"The grid gives {key} as {values!r}. Give a list of one or more values.")
    if (size := math.prod(map(len, axes.values()))) > MAX_RUNS:
        raise UserError(
            f"The grid has {size:,} runs, and a sweep can have at most {MAX_RUNS}. Split it, or give fewer values."
        )
    specs = (_changed(spec, dict(zip(axes, values, strict=True))) for values in itertools.product(*axes.values()))
    return list({spec.model_dump_json(): spec for spec in specs}.values())


def _changed(spec: Spec, changes: dict[str, Any]) -> Spec:
    values = spec.model_dump()
    for dotted, value in changes.items():
        key, _, entry = str(dotted).partition(".")
        table = values.get(key)
        # NumPy scalars, such as those from np.logspace, become Python numbers.
        value = value.item() if getattr(value, "ndim", None) == 0 else value
        values[key] = {**(table if isinstance(table, dict) else {}), entry: value} if entry else value
    return Spec(**values)
