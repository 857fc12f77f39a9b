"""Predictions from a saved model, through the same code that scored it in training."""

import json
from pathlib import Path

import torch
from lightning.fabric import Fabric
from transformers import AutoTokenizer

from .config import Config, parse_flags
from .devices.engine import Engine
from .evaluation.scoring import assess
from .kinds import DTYPES
from .model.saved import load_saved
from .output.tables import beside_inputs
from .reading.rows import read_rows


def predict_rows(cfg: Config) -> None:
    fabric = Fabric(accelerator="cuda" if torch.cuda.is_available() else "cpu", devices=1)
    model = load_saved(cfg)
    for weight in model.parameters():
        if weight.is_floating_point():
            weight.data = weight.data.to(DTYPES[cfg.precision])
    engine = Engine(cfg, fabric, model.to(fabric.device) if model.device != fabric.device else model)
    rows = read_rows(cfg.train, cfg.dialects["train"])
    tokenizer = AutoTokenizer.from_pretrained(cfg.model, trust_remote_code=cfg.trust_remote_code)
    predictions = assess(cfg, engine, tokenizer, rows)[1]
    Path(cfg.out).write_text(json.dumps(beside_inputs(rows[:], predictions)))


def main() -> None:
    predict_rows(parse_flags())
