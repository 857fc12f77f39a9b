import copy
import re
from pathlib import Path

from safetensors.torch import save_file

from ...config import Config
from ...devices.strategy import Trainer
from ...kinds import HEAD
from ...objective.task import AutoModel
from .collect import collect_weights

PEFT_TASKS = {
    "AutoModelForSequenceClassification": "SEQ_CLS",
    "AutoModelForTokenClassification": "TOKEN_CLS",
    "AutoModelForSeq2SeqLM": "SEQ_2_SEQ_LM",
    "AutoModelForCausalLM": "CAUSAL_LM",
}


def save_adapter(cfg: Config, trainer: Trainer, folder: Path) -> None:
    """Every trained weight, under peft's names: it loads a head, biases and norms along with the adapter."""
    if weights := collect_weights(trainer, trained_only=True):
        config = copy.copy(trainer.model.peft_config["default"])
        config.base_model_name_or_path, config.task_type = cfg.model, PEFT_TASKS[AutoModel.__name__]
        config.modules_to_save = sorted({head[1] for name in weights if (head := re.search(HEAD, name))}) or None
        config.inference_mode = True
        config.save_pretrained(folder)
        renamed = {"base_model.model." + name.replace(".default", ""): value for name, value in weights.items()}
        save_file(renamed, folder / "adapter_model.safetensors", {"format": "pt"})
        # Apart, since transformers takes a folder with a config.json for a whole model.
        base = copy.copy(trainer.model.config)
        vars(base).pop("quantization_config", None)  # With it, the base's files would be taken for quantized ones.
        base.save_pretrained(folder / "base")
        if trainer.model.can_generate():
            trainer.model.generation_config.to_json_file(folder / "base" / "generation_config.json")
