"""From a spec to a plan: every `auto` settled, every problem named, and the script."""

import os
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from ..data.facts import DataFacts
from ..errors import UserError
from ..hardware import Hardware, detect
from ..models.facts import ModelFacts
from ..script.job import ADAPTERS, Job
from ..script.render import render
from ..spec import PATH_KEYS, Spec, SpecLike, anchor_paths, as_spec
from .auto import settle_hardware
from .conflicts import conflicts, world_size
from .findings import find
from .result import Plan, Problem
from .task_rules import T5_FAMILY

METRICS = {
    "classification": ("loss", "accuracy", "f1", "roc_auc"),
    "regression": ("loss", "rmse", "pearson", "spearman"),
    "seq2seq": ("loss", "perplexity"),
    "causal_lm": ("loss", "perplexity"),
}


def plan(source: SpecLike, hardware: Hardware | None = None) -> Plan:
    """A mistake in the spec comes back among the plan's problems."""
    spec, hardware = as_spec(source), hardware or detect()
    spec = spec.replace(**{key: anchor_paths(getattr(spec, key), Path.cwd()) for key in PATH_KEYS})
    found = find(spec)
    problems = conflicts(spec, hardware) + found.problems
    result = Plan(spec, problems, world_size(spec, hardware), found.model, found.data, found.tokens)
    if not (found.model and found.data and found.tokens) or _blocks_script(problems):
        return result

    spec = _settle_training(spec.replace(**found.settled), found.data)
    spec = settle_hardware(spec, hardware, found.model, found.tokens)
    problems = [*conflicts(spec, hardware), *_job_problems(spec, found.model, found.data), *found.problems]
    if _blocks_script(problems):
        return replace(result, problems=problems)
    script = render(Job(spec, found.data, found.config_changes, found.model.plain_head))
    return replace(result, spec=spec, problems=problems, script=script)


def export(spec: SpecLike, path: str | os.PathLike[str]) -> Path:
    """Write the job's standalone script. It may be for another machine, so this one's limits do not bar it."""
    result = plan(spec)
    script = result.script or result.checked_script()
    try:
        Path(path).parent.mkdir(parents=True, exist_ok=True)
        Path(path).write_text(script, encoding="utf-8")
    except OSError as error:
        raise UserError(f"Cannot write {path}: {error.strerror}. Choose another file.") from None
    return Path(path)


def _blocks_script(problems: list[Problem]) -> bool:
    return any(problem.severity == "error" and not problem.only_here for problem in problems)


def _settle_training(spec: Spec, data: DataFacts) -> Spec:
    wants_text = data.task == "seq2seq" or bool(data.tests) or spec.metric in ("bleu", "chrf")
    return spec.replace(
        learning_rate=(5e-5 if spec.tuning == "full" else 3e-4) if spec.learning_rate == "auto" else spec.learning_rate,
        generate=data.layout in ("answers", "chat") and wants_text if spec.generate == "auto" else spec.generate,
        # An adapter alone would be useless, since its random base exists nowhere else.
        merge=spec.merge or (spec.init == "random" and spec.tuning.startswith(ADAPTERS)),
    )


def _job_problems(spec: Spec, model: ModelFacts, data: DataFacts) -> Iterator[Problem]:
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
    if spec.compile and spec.strategy == "zero3":
        yield Problem("note", "Under ZeRO-3 the blocks are not compiled, since DeepSpeed gathers weights inside them.")
