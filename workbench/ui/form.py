"""The form, derived from Spec's fields: its controls, conversion between text and values, and invalid choices."""

import contextlib
import json
import re
from functools import cache
from typing import Any

from ..errors import UserError
from ..gpus import GPU_MODELS
from ..hardware import Hardware
from ..placement import hardware_for
from ..planning.rules.conflicts import conflicts
from ..script.literals import literal
from ..spec import PATH_KEYS, Spec, changed_keys, parse_value
from ..strategies import STRATEGIES
from ..tasks import TASKS

UP_FRONT = {
    "Model": ["model", "init", "model_overrides", "task"],
    "Data": ["train", "text", "target", "rejected", "label_columns"],
    "Training": ["tuning", "strategy", "precision", "offload", "devices", "gpu"],
}
TABLES = ("model_overrides", "logger_options", "deepspeed", "slurm_options")
UNITS = {
    "max_length": "tokens", "max_target_length": "tokens", "batch_size": "rows", "micro_batch_size": "rows",
    "eval_every": "steps", "checkpoint_every": "steps", "time_limit": "s", "hang_timeout": "s", "host_memory": "GiB",
}  # fmt: skip
SPACES_MATTER = ("prompt", "separator")
LABELS: dict[str, str] = {
    **{name: strategy.title for name, strategy in STRATEGIES.items()},
    **{name: task.title for name, task in TASKS.items()},
    "lora": "LoRA", "lora_bias": "LoRA + bias", "lora_norm": "LoRA + norm", "bit_fit": "Bias", "norm_fit": "Norm",
    "ia3": "IA3", "ia3_bias": "IA3 + bias", "ia3_norm": "IA3 + norm", "nvme": "NVMe",
    "true": "Yes", "false": "No", "cls": "CLS", "csv": "CSV", "json": "JSON", "roc_auc": "ROC-AUC", "rmse": "RMSE",
    "rslora": "rsLoRA", "dora": "DoRA", "bleu": "BLEU", "chrf": "chrF", "f1": "F1", ".": "Point", ",": "Comma",
    "micro_f1": "Micro F1", "macro_f1": "Macro F1", "conll": "CoNLL",
    "adamw": "AdamW", "adamw_8bit": "AdamW, 8-bit",
    **{name: name for name in ("fp32", "bf16", "fp16", "fp8", "int8", "nf4", "xlsx")},
}  # fmt: skip


def sections() -> list[dict[str, Any]]:
    shown = {key for keys in UP_FRONT.values() for key in keys}
    more: dict[str, list[str]] = {}
    for key, schema in _schemas().items():
        if key not in shown:
            more.setdefault(schema["group"], []).append(key)
    return [
        {"title": title, "more": groups is more, "fields": [_control(key) for key in keys]}
        for groups in (UP_FRONT, more)
        for title, keys in groups.items()
    ]


def _control(key: str) -> dict[str, Any]:
    schema = _schemas()[key]
    options = [{"text": as_text(key, value), "label": label(key, value)} for value in choices(key)]
    return {
        "key": key,
        "title": schema["title"],
        "help": schema["description"],
        "unit": UNITS.get(key, ""),
        "options": options,
        "path": key in PATH_KEYS,
        "known": list(GPU_MODELS) if key == "gpu" else [],
        "unset": "This machine" if key == "gpu" else "",
    }


def as_sweep_key(key: str) -> dict[str, str]:
    """The help for a key in a sweep, which takes values as a spec spells them and not by the form's labels."""
    schema, values = _schemas()[key], ", ".join(as_text(key, value) for value in choices(key))
    return {"title": schema["title"], "help": schema["description"] + f" Values: {values}." * bool(values)}


@cache
def _schemas() -> dict[str, Any]:
    return Spec.model_json_schema()["properties"]


def choices(key: str) -> list[Any]:
    """Every value that the key takes, or nothing if it takes free text or numbers too."""
    values = []
    for option in _schemas()[key].get("anyOf", [_schemas()[key]]):
        if option.get("type") == "boolean":
            values += [True, False]
        elif "enum" in option or "const" in option:
            values += option.get("enum") or [option["const"]]
        else:
            return []
    return values


def label(key: str, value: Any) -> str:
    text = as_text(key, value)
    return LABELS.get(text, text.replace("_", " ").capitalize()) if choices(key) else text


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
    exact = _toml(value).removesuffix(".0")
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
            found[text] = {"reason": worst.message, "disabled": worst.only_here}
    return found
