"""model/, complete or absent."""

import json
from dataclasses import asdict
from pathlib import Path

from ..config import Config
from ..devices.strategy import Trainer
from ..kinds import Tokenizer
from .card import JOB, MODEL_CARD
from .folders import discard, publish
from .saving import save_weights


def save_model(cfg: Config, trainer: Trainer, tokenizer: Tokenizer) -> None:
    """Written aside and then renamed, so that a model/ which exists is whole."""
    folder = Path(cfg.out, "model.partial")
    if trainer.fabric.is_global_zero:
        discard(folder)
    save_weights(cfg, trainer, folder)
    if trainer.fabric.is_global_zero:
        tokenizer.save_pretrained(folder)
        (folder / "README.md").write_text(MODEL_CARD, encoding="utf-8")
        # What `workbench predict` needs in order to feed the model as it was trained.
        kept = ("text", "target", "labels", "prompt", "max_length", "max_target_length", "quantize", "precision")
        inputs = {"format": 1, **JOB, **{key: value for key, value in asdict(cfg).items() if key in kept}}
        inputs["trust_remote_code"] = cfg.trust_remote_code
        inputs["columns"] = list(cfg.dialects["train"]["convert"])
        (folder / "inputs.json").write_text(json.dumps(inputs, indent=2))
        publish(folder)
    trainer.fabric.barrier()
