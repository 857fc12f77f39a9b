"""Runs in the helper: looks at the model and the data, through the very code that the script will run."""

import json
import pkgutil
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from types import ModuleType
from typing import Any

import torch

from ..data.describe import describe
from ..errors import UserError, gist
from ..memory.profile import Profile
from ..memory.tracing.profiling import profile_model
from ..models.architecture import read_config, summarize
from ..models.facts import Architecture, ModelFacts
from ..models.head import has_plain_head
from ..models.shapes import shipped_shape
from ..script.job import LOGGERS, Job
from ..script.render import assemble
from ..spec import Spec
from .findings import Findings
from .result import Problem, RefusalError
from .task_rules import settle_task, stand_in_data
from .token_facts import measure_tokens
from .tokenizers import open_tokenizer, token_ids

MODEL_POINTS = (
    "model.blocks.find_blocks",
    "model.building.build_model",
    "kinds.DTYPES",
    "model.own_code.register_own_code",
)
TUNING_POINTS = ("model.position_bias.lay_out_position_bias", "model.float8.use_float8")
TRACED_POINTS = ("model.tables.narrow_tables", "output.flops.FlopCounter")
ENTRY_POINTS = (
    "encoding.tokens.build_tokenizer",
    "encoding.tokens.rows_at_once",
    "encoding.examples.encode",
    "encoding.holdout.load_splits",
    *MODEL_POINTS,
)


def inspect(values: str) -> Findings:
    findings = Findings()
    with _as_problem(findings):
        _inspect(Spec(**json.loads(values)), findings)
    return findings


@contextmanager
def _as_problem(findings: Findings) -> Iterator[None]:
    try:
        yield
    except UserError as error:
        findings.problems.append(Problem("error", str(error), getattr(error, "fix", {})))


def _inspect(spec: Spec, findings: Findings) -> None:
    """The model is measured even without its data or tokenizer, since its memory does not depend on them."""
    _check_logger(spec)
    config = read_config(spec)
    architecture = summarize(config)
    with _as_problem(findings):
        findings.data = describe(spec, architecture.kind)
        findings.problems += [Problem("warning", warning) for warning in findings.data.warnings]
    data = findings.data or stand_in_data(spec, architecture)
    findings.settled = settle_task(spec, architecture, data)
    job, tokenizer = Job(spec.replace(**findings.settled), data), None
    with _as_problem(findings):
        tokenizer = open_tokenizer(load_code(job, *ENTRY_POINTS), job, config, findings.problems)
    findings.config_changes = token_ids(job, config, tokenizer)
    if layerdrop := [key for key in architecture.layerdrop_keys if key not in spec.model_overrides]:
        findings.config_changes |= dict.fromkeys(layerdrop, 0.0)
        findings.problems.append(Problem("note", "LayerDrop is turned off: each device would skip different layers."))
    elif architecture.layerdrop_keys:
        raise UserError("With LayerDrop each device would skip different layers. Take it out of model_overrides.")
    job = replace(job, config_changes=findings.config_changes)
    code = load_code(job, *ENTRY_POINTS)
    findings.model = _measure_model(code, job, architecture, findings.problems)
    findings.job = replace(job, plain_head=findings.model.plain_head, position_bias=findings.model.position_bias)
    if findings.data and tokenizer is not None:
        findings.tokens = measure_tokens(code, job, tokenizer, findings.problems)


def profile(job: Job, kernels: str) -> Profile:
    task = job.data.task
    tunings = [point for point in TUNING_POINTS if point.rpartition(".")[0] not in job.parts().omitted]
    code = load_code(job, *MODEL_POINTS, *tunings, *TRACED_POINTS, f"objective.task.{task}.row_losses")
    return profile_model(code, task, kernels, job.spec.precision, compiled=job.spec.compile is True)


def load_code(job: Job, *entry_points: str) -> Any:
    """The script's own functions, building the model from its config alone."""
    parts, values = job.parts(), job.values()
    parts.chosen["model.weights"] = "scratch"
    parts.omitted.add("model.quantizing")
    values["precision"] = "fp32"
    if shape := shipped_shape(job.spec.model):
        values |= {"model": shape["model_type"], "model_overrides": shape | values["model_overrides"]}
    module = sys.modules["inspected_script"] = ModuleType("inspected_script")
    exec(assemble(parts, values, *entry_points).text(), module.__dict__)  # noqa: S102 - our own code
    if job.spec.trust_remote_code and "model.own_code.register_own_code" in entry_points:
        module.register_own_code(module.Config(), job.spec.model)
    return module


def _check_logger(spec: Spec) -> None:
    if spec.logger and spec.logger not in LOGGERS:
        try:
            pkgutil.resolve_name(spec.logger)
        except (ImportError, AttributeError, ValueError) as error:
            raise UserError(
                f"Cannot import the logger {spec.logger!r}: {error}. "
                "Give tensorboard, csv, or a class such as lightning.pytorch.loggers.WandbLogger."
            ) from None


def _measure_model(code: Any, job: Job, architecture: Architecture, problems: list[Problem]) -> ModelFacts:
    spec = job.spec
    try:
        with torch.device("meta"):
            model = code.build_model(code.Config())
    except Exception as error:
        reason = gist(error)
        raise UserError(
            f"A {architecture.model_type} model cannot be built for {spec.task} with {spec.tuning} tuning: {reason} "
            "Change the task, pooling, tuning or model_overrides."
        ) from None
    blocks = code.find_blocks(model)
    if not any(weight.requires_grad for block in blocks.values() for weight in block.parameters()):
        message = (
            f"{spec.tuning} finds nothing to train inside a {architecture.model_type} model. Use norm_fit or lora."
        )
        raise RefusalError(message, tuning="norm_fit")
    if spec.tuning.endswith("_bias") and not code.find_biases(model):
        problems.append(Problem("warning", f"This model has no biases, so {spec.tuning} trains only the adapter."))
    config = model.config.get_text_config()
    return ModelFacts(
        architecture,
        parameters=model.num_parameters(),
        trainable_parameters=model.num_parameters(only_trainable=True),
        layers=len(blocks),
        width=config.hidden_size,
        vocabulary=config.vocab_size,
        position_bias=any(".relative_attention_bias." in name for name in model.state_dict()),
        plain_head=spec.task in ("seq2seq", "causal_lm") and has_plain_head(model),
    )
