"""What a job's training settings settle to, and which of them its model and data rule out."""

from collections.abc import Iterator

from ..data.facts import DataFacts
from ..models.facts import ModelFacts
from ..script.job import ADAPTERS
from ..spec import Spec
from .result import Problem
from .task_rules import T5_FAMILY

NARROWEST_FOR_FP8 = 1536
METRICS = {
    "classification": ("loss", "accuracy", "f1", "roc_auc"),
    "regression": ("loss", "rmse", "pearson", "spearman"),
    "seq2seq": ("loss", "perplexity"),
    "causal_lm": ("loss", "perplexity"),
}


def settle_training(spec: Spec, data: DataFacts) -> Spec:
    wants_text = data.task == "seq2seq" or bool(data.tests) or spec.metric in ("bleu", "chrf")
    return spec.replace(
        learning_rate=(5e-5 if spec.tuning == "full" else 3e-4) if spec.learning_rate == "auto" else spec.learning_rate,
        generate=data.layout in ("answers", "chat") and wants_text if spec.generate == "auto" else spec.generate,
        # An adapter alone would be useless, since its random base exists nowhere else.
        merge=spec.merge or (spec.init == "random" and spec.tuning.startswith(ADAPTERS)),
    )


def job_problems(spec: Spec, model: ModelFacts, data: DataFacts) -> Iterator[Problem]:
    if spec.generate and data.layout not in ("answers", "chat"):
        yield Problem("error", "This data has no answers to generate. Turn generate off.", {"generate": "auto"})
    metrics = METRICS[data.task] + (("bleu", "chrf") if spec.generate else ())
    if spec.metric not in metrics:
        yield Problem(
            "error", f"This job has no {spec.metric}. Set metric to one of {', '.join(metrics)}.", {"metric": "loss"}
        )
    held_out = (data.train.rows or 10**9) * spec.validation_share >= (10 if data.layout == "stream" else 1)
    if not (data.validation or held_out):
        if spec.keep_best or spec.patience:
            yield Problem(
                "error", "keep_best and patience need validation rows. Give validation, or raise validation_share."
            )
        elif spec.validation_share:
            yield Problem("note", "There are too few rows to hold any out, so there will be no validation.")
    if spec.precision == "fp16" and model.architecture.model_type in T5_FAMILY:
        yield Problem("warning", "T5 models often overflow in fp16. Use bf16 or fp32.", {"precision": "auto"})
    if spec.precision == "fp8" and model.width % 16:
        message = f"fp8 needs a width that is a multiple of 16, and this model's is {model.width}. Use bf16."
        yield Problem("error", message, {"precision": "bf16"})
    elif spec.precision == "fp8" and model.width < NARROWEST_FOR_FP8:
        message = f"At a width of {model.width}, narrowing numbers to fp8 is likely to cost more than it saves."
        yield Problem("warning", f"{message} Use bf16.", {"precision": "bf16"})
    if spec.compile and spec.strategy == "zero3":
        yield Problem("note", "Under ZeRO-3 the blocks are not compiled, since DeepSpeed gathers weights inside them.")
