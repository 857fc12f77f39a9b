"""Runs in the helper. It looks at the model and the data through the very code that the script will run."""

import json
import pkgutil
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import torch

from ...data.describe import describe
from ...errors import RefusalError, UserError, gist
from ...memory.profile import Profile
from ...memory.tracing.profiling import profile_model
from ...models.architecture import read_config, summarize
from ...models.facts import Architecture, ModelFacts
from ...models.head import has_plain_head
from ...recipe.runtime.telemetry.loggers import LOGGERS
from ...script.execute import load_model_code
from ...script.job import Job
from ...spec import Spec
from ..problems import Problem
from ..rules.task import settle_task, stand_in_data
from .facts import JobFacts
from .tokenizers import open_tokenizer, token_ids
from .tokens import measure_tokens

DATA_POINTS = ("job.tasks.encode", "runtime.splits.read_splits", "runtime.splits.rows_at_once")
TRACED_POINTS = (
    "job.tasks.row_losses",
    "common.DTYPES",
    "runtime.evaluator.Evaluator",
    "runtime.layers.cast_position_tables",
    "runtime.telemetry.flops.FlopCounter",
)


def inspect(values: str) -> JobFacts:
    facts = JobFacts()
    with _as_problem(facts):
        _inspect(Spec(**json.loads(values)), facts)
    return facts


@contextmanager
def _as_problem(facts: JobFacts) -> Iterator[None]:
    try:
        yield
    except UserError as error:
        facts.problems.append(Problem("error", str(error), getattr(error, "fix", {})))


def _inspect(spec: Spec, facts: JobFacts) -> None:
    """The model is measured even without its data or tokenizer, since its memory does not depend on them."""
    _check_logger(spec)
    config = read_config(spec)
    architecture = summarize(config)
    with _as_problem(facts):
        facts.data = describe(spec, architecture.kind)
        facts.problems += [Problem("warning", warning) for warning in facts.data.warnings]
    data = facts.data or stand_in_data(spec, architecture)
    facts.settled = settle_task(spec, architecture, data)
    job, tokenizer = Job(spec.replace(**facts.settled), data), None
    with _as_problem(facts):
        tokenizer = open_tokenizer(job, config, facts.problems)
    facts.config_changes = token_ids(job, config, tokenizer)
    if layerdrop := [key for key in architecture.layerdrop_keys if key not in spec.model_overrides]:
        facts.config_changes |= dict.fromkeys(layerdrop, 0.0)
        facts.problems.append(Problem("note", "LayerDrop is turned off, or each device would skip different layers."))
    elif architecture.layerdrop_keys:
        raise UserError("With LayerDrop each device would skip different layers. Take it out of model_overrides.")
    job = replace(job, config_changes=facts.config_changes)
    code = load_model_code(job, *DATA_POINTS)
    facts.model = _measure_model(code, job, architecture, facts.problems)
    facts.job = replace(job, plain_head=facts.model.plain_head, position_bias=facts.model.position_bias)
    if facts.data and tokenizer is not None:
        facts.tokens = measure_tokens(code, job, tokenizer, facts.problems)


def profile(job: Job, kernels: str) -> Profile:
    chosen = job.choices()
    changes = {"runtime.layers.lay_out_position_bias": chosen.position_bias, "runtime.float8.use_float8": chosen.float8}
    code = load_model_code(job, *TRACED_POINTS, *(point for point, wanted in changes.items() if wanted))
    return profile_model(code, job.task, kernels, job.spec.precision, compiled=chosen.compile)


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
            model = code.build(code.Config())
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
    if spec.tuning.endswith("_bias") and not any("bias" in name for name, _ in model.named_parameters()):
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
        plain_head=job.task.writes_text and has_plain_head(model),
    )
