"""The code that scores and predicts with a model outside training, through the same functions that did so in it."""

import math
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, Self

import torch
from datasets import Dataset
from lightning.fabric import Fabric
from lightning.fabric.plugins.environments import LightningEnvironment
from peft import PeftConfig, PeftModel
from peft.tuners.trainable_tokens import TrainableTokensLayer
from torch import Tensor
from transformers import AutoConfig, GenerationConfig

from .choices import chosen
from .common import DTYPES, Batch, Model, Tokenizer
from .job.config import Config
from .job.model import build_model, register_remote_code
from .job.tasks import AutoModel, encode, row_losses
from .job.tasks.causal_lm import input_tokens
from .job.tokenizing import force_target_language
from .job.tuning import build_tuned_model
from .prompts import input_texts
from .runtime.batching import lengths_of
from .runtime.evaluator import Evaluator
from .runtime.experts import unpacked_shapes, use_grouped_experts
from .runtime.layers import keep_quantized_layout
from .runtime.mapping import build_mapped
from .runtime.placing import place_weights
from .runtime.quantizing import use_quantized_layers
from .runtime.stopping import stop_as_trained
from .runtime.strategies.engine import Engine

LOSS_TOKENS = 2048  # In a micro-batch, unless one row has more. Their logits take up to 3 GiB.


def load_as_trained(cfg: Config, device: torch.device, name: str, **options: Any) -> Model:
    """The model on the device, cast or quantized as it was in training."""

    def build() -> Model:
        loaded: Any = AutoModel.from_pretrained(name, dtype=torch.float32, output_loading_info=True, **options)
        model, report = loaded
        for key, weight in model.named_parameters():  # What the files lack was trained, and so not quantized.
            weight.requires_grad_(key in report["missing_keys"])
        return model

    model, _ = build_mapped(build)
    if chosen.quantized and chosen.adapter:
        use_quantized_layers(cfg, model)
        keep_quantized_layout(model)
    place_weights(cfg, model, device, DTYPES[cfg.precision])
    return model


def load_saved_model(cfg: Config, device: torch.device) -> Model:
    if chosen.adapter:
        settings, adapter = Path(cfg.model, "base"), PeftConfig.from_pretrained(cfg.model)
        base_name = str(adapter.base_model_name_or_path)
        if chosen.remote_code:
            register_remote_code(cfg, base_name)
        # An adapter that plain peft saved has no config of its base.
        options = {"config": AutoConfig.from_pretrained(settings)} if settings.exists() else {}
        base = load_as_trained(
            cfg, device, base_name, ignore_mismatched_sizes=True, revision=adapter.revision, **options
        )
        # peft then takes its layers for a quantized base. Those of IA3 would return fp32.
        if chosen.quantized and adapter.peft_type == "LORA":
            base.is_loaded_in_4bit, base.is_loaded_in_8bit = cfg.quantize == "nf4", cfg.quantize == "int8"
        if base.can_generate() and settings.exists():
            base.generation_config = GenerationConfig.from_pretrained(settings)
        with unpacked_shapes(base):
            model = PeftModel.from_pretrained(base, cfg.model, torch_device=device.type).get_base_model()
        if chosen.experts:
            use_grouped_experts(model)
        for layer in model.modules():
            if isinstance(layer, TrainableTokensLayer):
                layer.merge()  # Or it would copy the whole table for each generated token.
        return model
    else:
        if chosen.remote_code:
            register_remote_code(cfg, cfg.model)
        return load_as_trained(cfg, device, cfg.model)


def load_untrained_model(cfg: Config, device: torch.device, tokenizer: Tokenizer) -> Model:
    """The model as a run of this job has it before its first step."""
    if chosen.remote_code:
        register_remote_code(cfg, cfg.model)
    build = partial(build_model if chosen.full_tuning else build_tuned_model, cfg)
    model = build_mapped(build)[0] if chosen.pretrained else build()
    if chosen.languages:
        force_target_language(model, tokenizer)
    if chosen.quantized:
        use_quantized_layers(cfg, model)
        keep_quantized_layout(model)
    if chosen.experts and chosen.adapter:
        use_grouped_experts(model)
    place_weights(cfg, model, device, DTYPES[cfg.precision])
    if chosen.writes_text:
        stop_as_trained(cfg, model, tokenizer)
    return model


class Scorer(Evaluator):
    """Stands in for the runtime of a training run, on one device."""

    def __init__(self, cfg: Config, model: Model, tokenizer: Tokenizer, device: torch.device) -> None:
        # Inside a Slurm job, Fabric would otherwise take this process for one of its tasks.
        super().__init__(cfg, Fabric(accelerator=device.type, devices=1, plugins=LightningEnvironment()))
        self.model, self.tokenizer, self._engine = model, tokenizer, Engine(cfg, self.fabric, model)
        model.eval()

    def forget_rows(self) -> None:
        self._tokenized.clear()
        self._sources.clear()

    def each_row(self, function: Callable[[Self, Batch], Tensor], examples: Dataset) -> Tensor:
        size = min(self.cfg.micro_batch_size, len(examples))
        if chosen.writes_text and "labels" in examples.column_names:
            longest = lengths_of(examples.data.column("labels")).max()
            size = max(min(size, LOSS_TOKENS // int(longest)), 1)
        self._engine.micro_batch_size = size
        results = super().each_row(function, examples)
        self.model.eval()
        return results

    if chosen.pairs:
        reference_scores: Callable[[Dataset], Tensor]

        def with_reference(self, examples: Dataset) -> Dataset:
            for name, column in zip(("chosen", "rejected"), self.reference_scores(examples).T, strict=True):
                examples = examples.add_column(f"reference_{name}", column.contiguous().numpy(), new_fingerprint=name)
            return examples


def mean_losses(run: Any, rows: Dataset) -> list[float]:
    """Each row's loss, which is NaN if the row has nothing to score."""
    if not (examples := run.tokenize(rows, encode)):
        return [math.nan] * len(rows)
    return run.per_target(examples, run.each_row(row_losses, examples))[1]


def prompt_tokens(run: Any, rows: Dataset) -> list[list[int]]:
    """What the model is given of each row, before any cut."""
    if chosen.chat_template:
        return run.chat_prompts(rows)
    elif chosen.causal:
        return [ids or [run.tokenizer.eos_token_id] for ids in input_tokens(rows[:], run.cfg, run.tokenizer)]
    elif chosen.writes_text:
        return run.tokenizer(*input_texts(run.cfg, rows[:]), verbose=False).input_ids
    else:
        return list(run.tokenize(rows, encode)["input_ids"])
