"""The script that predicts with a saved model, through the same code that scored the model in training."""

import json
from pathlib import Path
from typing import Any

import torch
from lightning.fabric import Fabric
from peft import PeftConfig, PeftModel
from peft.tuners.trainable_tokens import TrainableTokensLayer
from transformers import AutoConfig, AutoTokenizer, GenerationConfig

from .choices import chosen
from .common import DTYPES, Model
from .job.config import Config
from .job.model import register_remote_code
from .job.tasks import AutoModel, predict
from .runtime.evaluator import Evaluator
from .runtime.experts import unpacked_shapes, use_grouped_experts
from .runtime.mapping import build_mapped
from .runtime.placing import place_weights
from .runtime.quantizing import use_quantized_layers
from .runtime.readers.rows import read_rows
from .runtime.strategies.engine import Engine
from .runtime.tables import beside_inputs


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
    place_weights(cfg, model, device, DTYPES[cfg.precision])
    return model


def load_saved_model(cfg: Config, device: torch.device) -> Model:
    if chosen.adapter:
        settings, adapter = Path(cfg.model, "base"), PeftConfig.from_pretrained(cfg.model)
        base_name = adapter.base_model_name_or_path
        if chosen.remote_code:
            register_remote_code(cfg, str(base_name))
        options = {"config": AutoConfig.from_pretrained(settings), "revision": adapter.revision}
        base = load_as_trained(cfg, device, str(base_name), ignore_mismatched_sizes=True, **options)
        # peft then takes its layers for a quantized base. Those of IA3 would return fp32.
        if chosen.quantized and adapter.peft_type == "LORA":
            base.is_loaded_in_4bit, base.is_loaded_in_8bit = cfg.quantize == "nf4", cfg.quantize == "int8"
        if base.can_generate():
            base.generation_config = GenerationConfig.from_pretrained(settings)
        with unpacked_shapes(base):
            model = PeftModel.from_pretrained(base, cfg.model).get_base_model()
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


def write_predictions(cfg: Config) -> None:
    fabric = Fabric(accelerator="cuda" if torch.cuda.is_available() else "cpu", devices=1)
    run: Any = Evaluator(cfg, fabric)
    model = run.model = load_saved_model(cfg, fabric.device)
    for weight in model.parameters():  # peft loads an adapter in fp32.
        if weight.is_floating_point():
            weight.data = weight.data.to(DTYPES[cfg.precision])
    run._engine = Engine(cfg, fabric, model.to(fabric.device))
    run.tokenizer = AutoTokenizer.from_pretrained(cfg.model, trust_remote_code=cfg.trust_remote_code)
    rows = read_rows(cfg.train, cfg.dialects["train"])
    Path(cfg.out).write_text(json.dumps(beside_inputs(rows[:], predict(run, rows))))
