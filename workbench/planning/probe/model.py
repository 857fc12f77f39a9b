"""Runs in the helper. It builds the job's model on the meta device, and measures it."""

from contextlib import suppress
from dataclasses import replace
from typing import Any

import torch

from ...errors import RefusalError, UserError, gist
from ...memory.tracing.trial import failure_on_text
from ...models.architecture import vocabulary_of
from ...models.facts import Architecture, ModelFacts
from ...models.families import CLASSIFIERS, TOKEN_CLASSIFIERS, is_recurrent
from ...models.head import find_logit_transform
from ...models.packing import packs_exactly
from ...script.job import Job
from ..problems import Problem
from .experts import experts_left_out, has_experts


def measure_model(code: Any, job: Job, architecture: Architecture, problems: list[Problem]) -> ModelFacts:
    family = architecture.model_type
    if job.task.new_head and not job.spec.trust_remote_code:
        _check_head(job, architecture)
    model = _build(code, job, family)
    try:
        return _measure(code, model, job, architecture, problems)
    except UserError:
        raise
    except Exception as error:
        raise UserError(
            f"The workbench cannot train the architecture {family}, which is laid out in a way that it does not know "
            f"({_reason(error)}). Choose another model."
        ) from None


def _reason(error: Exception) -> str:
    return gist(f"{type(error).__name__}: {' '.join(str(error).split())}").rstrip(".")


def _check_head(job: Job, architecture: Architecture) -> None:
    family, pooled = architecture.model_type, job.spec.pooling != "auto"
    if family in (TOKEN_CLASSIFIERS if pooled else CLASSIFIERS):
        return
    if family in (CLASSIFIERS if pooled else TOKEN_CLASSIFIERS):
        other = "auto" if pooled else "mean"
        message = f"transformers has no head with {job.spec.pooling} pooling for the architecture {family}."
        raise RefusalError(f"{message} Set pooling to {other}.", pooling=other)
    message = f"transformers has no {job.data.task} head for the architecture {family}. Choose another model"
    if architecture.kind == "encoder":
        raise UserError(f"{message}.")
    task = "causal_lm" if architecture.kind == "decoder" else "seq2seq"
    raise RefusalError(f"{message}, or set task to {task}, so that it learns to write each answer.", task=task)


def _build(code: Any, job: Job, family: str) -> Any:
    try:
        with torch.device("meta"):
            return code.build(code.Config())
    except ImportError as error:
        raise UserError(f"The architecture {family} needs a library that is missing ({_reason(error)}).") from None
    except Exception as error:
        raise UserError(
            f"A {family} model cannot be built for {job.spec.task} with {job.spec.tuning} tuning: {_reason(error)}. "
            "Change the task, pooling, tuning, lora_targets or model_overrides."
        ) from None


def _measure(code: Any, model: Any, job: Job, architecture: Architecture, problems: list[Problem]) -> ModelFacts:
    spec, family = job.spec, architecture.model_type
    blocks = code.find_blocks(model)
    if not blocks:
        raise ValueError("it has no list of blocks")
    if not any(weight.requires_grad for block in blocks.values() for weight in block.parameters()):
        message = f"{spec.tuning} finds nothing to train inside a {family} model. Use norm_fit or lora."
        raise RefusalError(message, tuning="norm_fit")
    if spec.tuning.endswith("_bias") and not any("bias" in name for name, _ in model.named_parameters()):
        problems.append(Problem("warning", f"This model has no biases, so {spec.tuning} trains only the adapter."))
    problems += experts_left_out(model, job)
    facts = ModelFacts(
        architecture,
        parameters=model.num_parameters(),
        trainable_parameters=model.num_parameters(only_trainable=True),
        layers=len(blocks),
        width=model.config.get_text_config().hidden_size,
        vocabulary=_embedding_rows(model),
        position_bias=any(".relative_attention_bias." in name for name in model.state_dict()),
        experts=has_experts(model),
        recurrent=is_recurrent(model),
    )
    # A model's own code may have kernels that fail in any way without a GPU.
    if not spec.trust_remote_code and (error := failure_on_text(model, job.task.writes_text)):
        fix = "Fix model_overrides, or choose another model" if spec.model_overrides else "Choose another model"
        raise UserError(f"This {family} model fails in transformers when given text alone ({_reason(error)}). {fix}.")
    may_pack = architecture.kind == "decoder" and not spec.trust_remote_code
    packable = may_pack and packs_exactly(code, _build(code, job, family), job.task.new_head)
    transform = find_logit_transform(model) if job.task.writes_text else None
    return replace(facts, logit_transform=transform, packable=packable)


def _embedding_rows(model: Any) -> int:
    with suppress(NotImplementedError, AttributeError):
        return model.get_input_embeddings().num_embeddings
    return vocabulary_of(model.config)
