"""The script that feeds new rows to a saved model, as it was fed in training."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ..data.facts import Split
from ..errors import UserError
from ..hardware import detect
from ..script.job import input_parts
from ..script.render import assemble, with_main
from ..spec import Spec
from . import helper

FORMAT = 1
ROWS_A_PASS = 16


@dataclass(frozen=True)
class SavedModel:
    folder: Path
    inputs: dict[str, Any]  # Its inputs.json.

    @property
    def columns(self) -> list[str]:
        """Those that a row to predict on must have."""
        prompt = self.inputs.get("prompt", "")
        filled = [column for column in self.inputs["columns"] if "{" + column + "}" in prompt]
        return filled or [column for column in self.inputs["columns"] if column != self.inputs.get("target")]


def open_model(run_folder: Path) -> SavedModel:
    folder = run_folder.absolute() / "model"
    try:
        inputs = json.loads((folder / "inputs.json").read_text(encoding="utf-8"))
    except (OSError, ValueError):
        raise UserError(
            f"{run_folder.name} has no saved model. Predict once the run has finished or stopped."
        ) from None
    if inputs["format"] > FORMAT:
        raise UserError(f"A newer workbench saved {run_folder.name}. Upgrade this one.")
    return SavedModel(folder, inputs)


def prediction_script(model: SavedModel, location: str | list[str], reading: Spec) -> str:
    """It writes the input's columns and the predictions, as one JSON object of columns, to the file named by --out."""
    inputs = model.inputs
    split: Split = helper.call(
        "workbench.data.describe:describe_inputs", location, inputs["layout"], model.columns, reading
    )
    task, layout = inputs["task"], inputs["layout"]
    if layout in ("stream", "documents"):  # Each row is a text to go on from.
        layout = "answers" if task == "seq2seq" else "documents"
    parts = input_parts(task, layout, [split], inputs.get("prompt", ""))
    parts.chosen |= {
        "model.saved": "adapter" if (model.folder / "adapter_config.json").exists() else "whole",
        "objective.head": "own" if inputs["pooling"] == "auto" else "pooled",
    }
    if task in ("seq2seq", "causal_lm"):
        parts.chosen["evaluation.scoring"] = "answers_only"
    parts.omitted |= {"model.float8", "objective.head.unpacking"}
    if "quantize" not in inputs:
        parts.omitted.add("model.quantizing")
    if not inputs.get("trust_remote_code"):
        parts.omitted.add("model.own_code")
    values = {
        "prompt": "",
        "trust_remote_code": False,
        "text": model.columns,
        "max_target_length": inputs["max_length"],
        **inputs,
    } | {
        "out": "predictions.json",
        "model": str(model.folder),
        "train": split.location,
        "dialects": {"train": split.dialect},
        "batch_size": ROWS_A_PASS,
        "micro_batch_size": ROWS_A_PASS,
        "fixed_length": False,
        "length_multiple": 1,
    }
    if values["precision"] == "fp8":  # As it was evaluated.
        values["precision"] = "bf16"
    if values["precision"] == "fp16" and not detect().gpus:
        values["precision"] = "fp32"
    return with_main(assemble(parts, values, "predict.main"))
