"""Runs in the helper: looks at the model and the data, through the very code that the script will run."""

import json
import pkgutil
import sys
from dataclasses import replace
from types import ModuleType
from typing import Any

import torch

from ..data.describe import describe
from ..errors import UserError
from ..models.architecture import read_config, summarize
from ..models.facts import Architecture, ModelFacts
from ..models.head import has_plain_head
from ..script.job import LOGGERS, Job
from ..script.render import assemble
from ..spec import Spec
from .findings import Findings
from .result import Problem, RefusalError
from .task_rules import settle_task
from .token_facts import measure_tokens

ENTRY_POINTS = (
    "encoding.tokens.build_tokenizer",
    "encoding.examples.encode",
    "encoding.holdout.load_splits",
    "model.blocks.find_blocks",
    "model.building.build_model",
)


def inspect(values: str) -> Findings:
    findings = Findings()
    try:
        _inspect(Spec(**json.loads(values)), findings)
    except RefusalError as refusal:
        findings.problems.append(Problem("error", str(refusal), refusal.fix))
    except UserError as error:
        findings.problems.append(Problem("error", str(error)))
    return findings


def _inspect(spec: Spec, findings: Findings) -> None:
    _check_logger(spec)
    config = read_config(spec)
    architecture = summarize(config)
    data = findings.data = describe(spec, architecture.kind)
    findings.problems += [Problem("warning", warning) for warning in data.warnings]
    findings.settled = settle_task(spec, architecture, data)
    job = Job(spec.replace(**findings.settled), data)
    code = _load_code(job)
    tokenizer = _open_tokenizer(code, job, config)
    findings.config_changes = _token_ids(job, config, tokenizer)
    if layerdrop := [key for key in architecture.layerdrop_keys if key not in spec.model_overrides]:
        findings.config_changes |= dict.fromkeys(layerdrop, 0.0)
        findings.problems.append(Problem("note", "LayerDrop is turned off: each device would skip different layers."))
    elif architecture.layerdrop_keys:
        raise UserError("With LayerDrop each device would skip different layers. Take it out of model_overrides.")
    code = _load_code(replace(job, config_changes=findings.config_changes))
    findings.model = _measure_model(code, job, architecture, findings.problems)
    findings.tokens = measure_tokens(code, job, tokenizer, findings.problems)


def _load_code(job: Job) -> Any:
    """The script's own functions, building the model from its config alone."""
    parts = job.parts()
    parts.chosen |= {"model.weights": "scratch", "objective.loss": "plain"}
    module = sys.modules["inspected_script"] = ModuleType("inspected_script")
    exec(assemble(parts, job.values(), *ENTRY_POINTS).text(), module.__dict__)  # noqa: S102 - our own code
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


def _open_tokenizer(code: Any, job: Job, config: Any) -> Any:
    spec, name = job.spec, job.spec.tokenizer or job.spec.model
    as_bytes = {"tokenizer": "bytes"} if spec.init == "random" else {}
    try:
        tokenizer = code.open_tokenizer(code.Config())
        # Given a folder with only a config, transformers makes a tokenizer with no words, and does not complain.
        if len(tokenizer) <= len(tokenizer.added_tokens_decoder) + 1:
            raise ValueError("it has no vocabulary")
    except Exception as error:
        reason = str(error).strip().partition("\n")[0]
        message = f"Cannot load a tokenizer from {name!r} ({reason}). Set tokenizer to a hub name, a folder or bytes."
        raise RefusalError(message, **as_bytes) from None
    if tokenizer.pad_token_id is None or (tokenizer.eos_token_id is None and job.data.task in ("seq2seq", "causal_lm")):
        raise UserError(f"The tokenizer {name!r} has no end token. Choose another tokenizer.")
    if len(tokenizer) > (words := config.get_text_config().vocab_size):
        message = f"The tokenizer has {len(tokenizer):,} tokens and the model only {words:,}."
        if spec.init == "random":
            overrides = spec.model_overrides | {"vocab_size": len(tokenizer)}
            raise RefusalError(f"{message} Raise vocab_size in model_overrides.", model_overrides=overrides)
        raise RefusalError(f"{message} Use the model's own tokenizer.", tokenizer=None)
    return _with_languages(code, spec, tokenizer)


def _with_languages(code: Any, spec: Spec, tokenizer: Any) -> Any:
    codes = [spec.source_language, spec.target_language]
    if not hasattr(tokenizer, "tgt_lang") or spec.task != "seq2seq":
        if any(codes):
            message = "This model takes no language codes. Unset them, and name the languages in the prompt."
            raise RefusalError(message, source_language=None, target_language=None)
        return code.build_tokenizer(code.Config())
    known = list(getattr(tokenizer, "lang_code_to_id", None) or tokenizer.all_special_tokens)
    for key, language in zip(("source_language", "target_language"), codes, strict=True):
        if language not in known:
            near = [code for code in known if language and code.startswith(language[:2])] or known[-3:]
            raise UserError(
                f"This model needs {key} as one of its codes, such as {', '.join(near[:3])}; not {language!r}."
            )
    return code.build_tokenizer(code.Config())


def _token_ids(job: Job, config: Any, tokenizer: Any) -> dict[str, Any]:
    """The special tokens in which the config must follow the tokenizer."""
    wanted = {}
    if job.spec.init == "random" and job.spec.tokenizer:
        wanted = {key: getattr(tokenizer, key) for key in ("bos_token_id", "eos_token_id") if hasattr(config, key)}
    # A decoder needs no padding token, and naming one would freeze that token's embedding.
    if job.data.task != "causal_lm" or (wanted and getattr(config, "pad_token_id", None) is not None):
        wanted["pad_token_id"] = tokenizer.pad_token_id
    if job.data.task == "seq2seq" and getattr(config, "decoder_start_token_id", None) is None:
        wanted["decoder_start_token_id"] = tokenizer.pad_token_id
    return {key: value for key, value in wanted.items() if getattr(config, key, None) != value}


def _measure_model(code: Any, job: Job, architecture: Architecture, problems: list[Problem]) -> ModelFacts:
    spec = job.spec
    try:
        with torch.device("meta"):
            model = code.build_model(code.Config())
    except Exception as error:
        reason = str(error).strip().partition("\n")[0][:300]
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
        plain_head=spec.task in ("seq2seq", "causal_lm") and has_plain_head(model),
    )
