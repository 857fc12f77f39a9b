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
from .job.quantizing import quantization_options
from .job.tasks import AutoModel, predict
from .runtime.evaluator import Evaluator
from .runtime.readers.rows import read_rows
from .runtime.strategies.engine import Engine
from .runtime.tables import beside_inputs


def load_saved_model(cfg: Config) -> Model:
    if chosen.adapter:
        settings, adapter = Path(cfg.model, "base"), PeftConfig.from_pretrained(cfg.model)
        base_name = adapter.base_model_name_or_path
        if chosen.remote_code:
            register_remote_code(cfg, str(base_name))
        options: dict[str, Any] = {"config": AutoConfig.from_pretrained(settings), "dtype": torch.float32}
        if chosen.quantized:
            options |= quantization_options(cfg)
        base = AutoModel.from_pretrained(base_name, revision=adapter.revision, ignore_mismatched_sizes=True, **options)
        if base.can_generate():
            base.generation_config = GenerationConfig.from_pretrained(settings)
        model = PeftModel.from_pretrained(base, cfg.model).get_base_model()
        for layer in model.modules():
            if isinstance(layer, TrainableTokensLayer):
                layer.merge()  # Or it would copy the whole table for each generated token.
        return model
    else:
        if chosen.remote_code:
            register_remote_code(cfg, cfg.model)
        return AutoModel.from_pretrained(cfg.model, dtype=torch.float32)


def write_predictions(cfg: Config) -> None:
    fabric = Fabric(accelerator="cuda" if torch.cuda.is_available() else "cpu", devices=1)
    run: Any = Evaluator(cfg, fabric)
    model = run.model = load_saved_model(cfg)
    for weight in model.parameters():
        if weight.is_floating_point():
            weight.data = weight.data.to(DTYPES[cfg.precision])
    run._engine = Engine(cfg, fabric, model.to(fabric.device) if model.device != fabric.device else model)
    run.tokenizer = AutoTokenizer.from_pretrained(cfg.model, trust_remote_code=cfg.trust_remote_code)
    rows = read_rows(cfg.train, cfg.dialects["train"])
    Path(cfg.out).write_text(json.dumps(beside_inputs(rows[:], predict(run, rows))))
