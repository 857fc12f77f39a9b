"""The script that feeds new rows to a saved model, as it was fed in training."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ..data.facts import Split
from ..errors import UserError
from ..hardware import detect
from ..planning.probe import helper
from ..recipe.choices import Choices
from ..script.job import reading_choices
from ..script.settings import with_config
from ..spec import Spec
from ..tasks import TASKS

FORMAT = 2
MICRO_BATCH_SIZE = 16


@dataclass(frozen=True)
class SavedModel:
    folder: Path
    inputs: dict[str, Any]  # Its inputs.json.

    @property
    def has_chat_template(self) -> bool:
        """In format 1 only conversations went through one."""
        return self.inputs.get("chat_template", self.inputs["layout"] == "chat")

    @property
    def columns(self) -> list[str]:
        """The columns that a row to predict on must have."""
        prompt = self.inputs.get("prompt", "")
        filled = [column for column in self.inputs["columns"] if "{" + column + "}" in prompt]
        if self.has_chat_template:  # Its other columns, such as the system prompt, may be left out.
            return filled or self.inputs["text"]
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


def prediction_script(model: SavedModel, location: str | list[str], reading: Spec, out: Path) -> str:
    """The script writes the input's columns and the predictions to `out`, as one JSON object of columns."""
    inputs, task = model.inputs, TASKS[model.inputs["task"]]
    arguments = location, inputs["layout"], model.columns, reading, bool(inputs.get("chat_template"))
    split: Split = helper.call("workbench.data.describe:describe_inputs", *arguments)
    has_no_prompts = inputs["layout"] in ("stream", "documents")  # Each row is then a text to continue.
    choices = Choices(
        task=inputs["task"],
        layout=(has_no_prompts and task.prompt_layout) or inputs["layout"],
        **reading_choices([split], inputs.get("prompt", "")),
        chat_template="model" if model.has_chat_template else "",
        generate=task.writes_text,
        writes_text=task.writes_text,
        causal=task.is_causal,
        multimodal=inputs.get("multimodal", ""),
        pooling=inputs["pooling"],
        token_head=task.classes(pooled=inputs["pooling"] != "auto")[0] == "AutoModelForTokenClassification",
        entities=inputs.get("entities", False),
        adapter="saved" * (model.folder / "adapter_config.json").exists(),
        quantized="quantize" in inputs,
        experts=inputs.get("experts", False),  # Without the key, the experts had neither LoRA nor nf4.
        remote_code=bool(inputs.get("trust_remote_code")),
    )
    defaults = {
        "prompt": "",
        "target": "",
        "revisions": {},
        "stop_tokens": [],
        "trust_remote_code": False,
        "text": model.columns,
        "max_target_length": inputs["max_length"],
    }
    values = (
        defaults
        | inputs
        | {
            "out": str(out),
            "resume": False,
            "model": str(model.folder),
            "train": split.location,
            "dialects": {"train": split.dialect},
            "batch_size": MICRO_BATCH_SIZE,
            "micro_batch_size": MICRO_BATCH_SIZE,
            "fixed_length": False,
            "length_multiple": 1,
        }
    )
    if values["precision"] == "fp8":  # The model was evaluated in bf16 too.
        values["precision"] = "bf16"
    if values["precision"] == "fp16" and not detect().gpus:
        values["precision"] = "fp32"
    return with_config(choices, values, ["prediction.write_predictions"]).text() + "\n\nwrite_predictions(Config())\n"
