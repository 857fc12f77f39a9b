"""The form, derived from Spec's fields: its controls, conversion between text and values, and invalid choices."""

import contextlib
import json
import os
import re
from pathlib import Path
from typing import Any

from ..errors import UserError
from ..gpus import GPU_MODELS, MIB
from ..hardware import Hardware, gib
from ..placement import hardware_for
from ..planning.rules.conflicts import conflicts
from ..runs.analysis.summary import number_text
from ..script.literals import literal
from ..spec import PATH_KEYS, Spec, changed_keys, parse_value
from .labels import choice_label, choices, schemas, title
from .messages import in_parts
from .wording import short_path

# Each section's rows. The fields of a row stand side by side where there is room.
UP_FRONT = {
    "Model": [["model"], ["init", "task"]],
    "Data": [["train"], ["text", "target"], ["rejected", "label_columns"]],
    "Training": [["tuning", "quantize"], ["strategy"], ["precision"], ["offload"], ["devices", "gpu"]],
}
TABLES = ("model_overrides", "logger_options", "deepspeed", "slurm_options")
UNITS = {
    "max_length": "tokens", "max_target_length": "tokens", "batch_size": "rows", "micro_batch_size": "rows",
    "eval_every": "steps", "checkpoint_every": "steps", "time_limit": "s", "hang_timeout": "s", "host_memory": "GiB",
}  # fmt: skip
SPACES_MATTER = ("prompt", "separator")
COLUMN_KEYS = ("text", "target", "rejected", "label_columns")
FILE_KEYS = (*PATH_KEYS, "label_names")
SUGGESTED = {
    **dict.fromkeys(PATH_KEYS, "path"),
    **dict.fromkeys(["train", "validation", "test"], "data"),
    **dict.fromkeys(["model", "tokenizer"], "model"),
    **dict.fromkeys(COLUMN_KEYS, "column"),
    "gpu": "gpu",
}


def sections() -> list[dict[str, Any]]:
    shown = {key for rows in UP_FRONT.values() for row in rows for key in row}
    more: dict[str, list[list[str]]] = {}
    for key, schema in schemas().items():
        if key not in shown:
            more.setdefault(schema["group"], []).append([key])
    return [
        {"title": name, "more": groups is more, "rows": [list(map(_control, row)) for row in rows]}
        for groups in (UP_FRONT, more)
        for name, rows in groups.items()
    ]


def _control(key: str) -> dict[str, Any]:
    gpus = [{"value": name, "detail": gib(gpu.memory * MIB)} for name, gpu in GPU_MODELS.items() if key == "gpu"]
    return {
        "key": key,
        "title": title(key),
        "help": in_parts(schemas()[key]["description"]),
        "unit": UNITS.get(key, ""),
        "options": [{"text": as_text(key, value), "label": label(key, value)} for value in choices(key)],
        "suggests": SUGGESTED.get(key, ""),
        "known": gpus,
        "unset": "This machine" if key == "gpu" else "",
    }


def as_sweep_key(key: str) -> dict[str, str]:
    """The help for a key in a sweep, which takes values as a spec spells them and not by the form's labels."""
    values = ", ".join(as_text(key, value) for value in choices(key))
    return {"title": title(key), "help": schemas()[key]["description"] + f" Values: {values}." * bool(values)}


def label(key: str, value: Any) -> str:
    return choice_label(as_text(key, value)) if choices(key) or value == "auto" else as_text(key, value)


def changes_between(old: Spec, new: Spec) -> list[dict[str, str]]:
    return [
        {"key": key, "title": title(key), "old": label(key, getattr(old, key)), "new": label(key, value)}
        for key, value in new
        if value != getattr(old, key)
    ]


def typed_path(path: str) -> str:
    """As a user would type it."""
    return path and short_path(Path(path).expanduser())


def with_short_paths(spec: Spec) -> Spec:
    """Paths inside the working folder are made relative to it, so that their names fit in their boxes."""
    return spec.replace(**{key: relative_paths(getattr(spec, key), Path.cwd()) for key in FILE_KEYS})


def relative_paths(value: Any, folder: Path) -> Any:
    """The reverse of `anchor_paths`."""
    if isinstance(value, list):
        return [relative_paths(item, folder) for item in value]
    if isinstance(value, dict):
        return {name: relative_paths(item, folder) for name, item in value.items()}
    is_inside = isinstance(value, str) and value.startswith(f"{folder}{os.sep}") and os.path.exists(value)  # noqa: PTH110
    return str(Path(value).relative_to(folder)) if is_inside else value


def default(key: str) -> Any:
    return Spec.model_fields[key].get_default()


def from_text(key: str, text: str) -> Any:
    """An empty box means the default."""
    text = text if key in SPACES_MATTER else text.strip()
    if not text:
        return default(key)
    if key in TABLES and not text.startswith("{"):
        value = parse_value(key, f"{{{text.rstrip(',')}}}")
        if not isinstance(value, dict):
            raise UserError('Write name = value with commas between, and text in quotes: a = 4, b = "gelu".')
        return value
    return parse_value(key, text)


def as_text(key: str, value: Any) -> str:
    """The plainest text that `from_text` reads back as this value."""
    if value in (None, [], {}, "") and value == default(key):
        return ""
    exact = number_text(value) if isinstance(value, float) else _toml(value)
    if key in TABLES:
        return exact[1:-1]
    plain = ", ".join(map(str, value)) if isinstance(value, list) else value
    is_plain = isinstance(plain, str) and plain.isprintable() and from_text(key, plain) == value
    return plain if is_plain else exact


def _toml(value: Any) -> str:
    if isinstance(value, dict):
        names = [name if re.fullmatch(r"[\w-]+", name, re.ASCII) else _toml(name) for name in value]
        return (
            "{" + ", ".join(f"{name} = {_toml(item)}" for name, item in zip(names, value.values(), strict=True)) + "}"
        )
    if isinstance(value, list):
        return "[" + ", ".join(map(_toml, value)) + "]"
    return json.dumps(value, ensure_ascii=False)


def as_python(spec: Spec) -> str:
    keys = "".join(f"    {key}={literal(value, 4, 5 + len(key))},\n" for key, value in changed_keys(spec).items())
    return f"from workbench import Spec, Workbench\n\nspec = Spec(\n{keys})\nWorkbench(spec)\n"


def values(spec: Spec, hardware: Hardware) -> dict[str, dict[str, Any]]:
    changed = changed_keys(spec)
    with contextlib.suppress(UserError):  # The plan says what is wrong with the GPU's name.
        hardware = hardware_for(spec, hardware)
    return {
        key: {"text": as_text(key, value), "changed": key in changed, "obstacles": _obstacles(spec, key, hardware)}
        | ({"columns": value} if key in COLUMN_KEYS else {})
        for key, value in spec
    }


def _obstacles(spec: Spec, key: str, hardware: Hardware) -> dict[str, dict[str, Any]]:
    """Why each option would not work.

    An option is disabled only if no change to another key could make it work, so that the user is never stuck.
    """
    errors = {
        as_text(key, option): [p for p in conflicts(spec.replace(**{key: option}), hardware) if p.severity == "error"]
        for option in choices(key)
    }
    found = {}
    for text, problems in errors.items():
        caused = [problem for problem in problems if not all(problem in others for others in errors.values())]
        if caused:
            worst = max(caused, key=lambda problem: problem.only_here)
            found[text] = {"reason": in_parts(worst.message), "disabled": worst.only_here}
    return found
