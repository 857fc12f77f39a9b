"""Runs in the helper. It builds the job's model on the meta device, and measures it."""

from typing import Any

import torch

from ...errors import RefusalError, UserError, gist
from ...models.facts import Architecture, ModelFacts
from ...models.head import has_plain_head
from ...script.job import Job
from ..problems import Problem
from .experts import frozen_experts


def measure_model(code: Any, job: Job, architecture: Architecture, problems: list[Problem]) -> ModelFacts:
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
    problems += frozen_experts(model, job)
    config = model.config.get_text_config()
    return ModelFacts(
        architecture,
        parameters=model.num_parameters(),
        trainable_parameters=model.num_parameters(only_trainable=True),
        layers=len(blocks),
        width=config.hidden_size,
        vocabulary=getattr(model.get_input_embeddings(), "num_embeddings", config.vocab_size),
        position_bias=any(".relative_attention_bias." in name for name in model.state_dict()),
        plain_head=job.task.writes_text and has_plain_head(model),
    )
