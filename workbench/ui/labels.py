"""The words that the screens use for the spec's keys and values, and for metrics."""

from functools import cache
from typing import Any, get_args

from ..spec import Metric, Spec
from ..strategies import STRATEGIES
from ..tasks import TASKS

LABELS: dict[str, str] = {
    **{name: strategy.title for name, strategy in STRATEGIES.items()},
    **{name: task.title for name, task in TASKS.items()},
    "lora": "LoRA", "lora_bias": "LoRA + bias", "lora_norm": "LoRA + norm", "bit_fit": "Bias", "norm_fit": "Norm",
    "ia3": "IA3", "ia3_bias": "IA3 + bias", "ia3_norm": "IA3 + norm", "nvme": "NVMe",
    "true": "Yes", "false": "No", "cls": "CLS", "csv": "CSV", "json": "JSON", "roc_auc": "ROC-AUC", "rmse": "RMSE",
    "rslora": "rsLoRA", "dora": "DoRA", "bleu": "BLEU", "chrf": "chrF", "f1": "F1", ".": "Point", ",": "Comma",
    "micro_f1": "Micro F1", "macro_f1": "Macro F1", "conll": "CoNLL",
    "adamw": "AdamW", "adamw_8bit": "8-bit AdamW",
    **{name: name for name in ("fp32", "bf16", "fp16", "fp8", "int8", "nf4", "xlsx")},
}  # fmt: skip


@cache
def schemas() -> dict[str, Any]:
    return Spec.model_json_schema()["properties"]


def title(key: str) -> str:
    return schemas()[key]["title"]


def choices(key: str) -> list[Any]:
    """Every value that the key takes, or nothing if it takes free text or numbers too."""
    values = []
    for option in schemas()[key].get("anyOf", [schemas()[key]]):
        if option.get("type") == "boolean":
            values += [True, False]
        elif "enum" in option or "const" in option:
            values += option.get("enum") or [option["const"]]
        else:
            return []
    return values


def choice_label(text: str) -> str:
    return LABELS.get(text, text.replace("_", " ").capitalize())


def metric_title(name: str) -> str:
    """A metric of the user's own keeps the name that they gave it."""
    return choice_label(name) if name in get_args(Metric) else name


def metric_words(name: str) -> str:
    """As `metric_title`, but for the middle of a sentence."""
    words = metric_title(name)
    is_common_noun = words != name and words[1].islower() and name not in ("pearson", "spearman")
    return words[0].lower() + words[1:] if is_common_noun else words
