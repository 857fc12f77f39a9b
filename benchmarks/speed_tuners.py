"""TRL with Liger, and Unsloth, on the rows of an exported script. It runs in the peer's own Python."""

import gc
import statistics
import sys
import time
import traceback
from dataclasses import dataclass
from functools import partial
from importlib.metadata import version
from importlib.util import find_spec
from typing import Any

import torch
from kernel_profile import end_profile, start_profile
from serving import tell

GPU = torch.cuda.is_available()
DTYPE = torch.bfloat16 if GPU else torch.float32  # Most CPUs take minutes over a step in bf16.
LINEAR = ["q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj"]
Rows = list[dict[str, list[int]]]  # Those of one step.


@dataclass(frozen=True)
class Setting:
    accumulation_steps: int
    padded: bool = False
    without_xformers: bool = False
    without_liger: bool = False

    def describe(self, rows: int) -> str:
        words = [name.replace("_", "-") for name, value in vars(self).items() if value is True]
        return " ".join([f"micro={rows // self.accumulation_steps}", *words, *["padding-free"] * (not self.padded)])


# None has activation checkpointing, since these rows fit an H100 without it.
SETTINGS = {
    "trl": [Setting(2), Setting(4), Setting(1), Setting(4, padded=True)],
    # DPOTrainer cannot do without padding. Liger stays once it is applied, so the setting without it is first.
    "trl-dpo": [Setting(4, padded=True, without_liger=True), *(Setting(steps, padded=True) for steps in (4, 2, 8, 1))],
    "unsloth": [Setting(1), Setting(2), Setting(1, without_xformers=True), Setting(4, padded=True)],
}


def load_for_trl(job: dict[str, Any]) -> Any:
    from peft import get_peft_model
    from transformers import AutoModelForCausalLM, BitsAndBytesConfig

    # cuDNN's attention would build a plan for every new length, which takes longer than the step.
    torch.backends.cuda.enable_cudnn_sdp(False)
    options: dict[str, Any] = {"attn_implementation": "flash_attention_2" if find_spec("flash_attn") else "sdpa"}
    if job["quantize"] == "nf4":
        options["quantization_config"] = BitsAndBytesConfig(
            load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_compute_dtype=DTYPE
        )
    device = "cuda" if GPU else "cpu"
    model = AutoModelForCausalLM.from_pretrained(job["model"], dtype=DTYPE, device_map=device, **options)
    if job["task"] == "preference":  # Given an adapter, DPOTrainer would run a copy of it in the reference too.
        return model
    return get_peft_model(model, lora_config(job), autocast_adapter_dtype=False)  # Adapters in bf16 are the faster.


def lora_config(job: dict[str, Any]) -> Any:
    from peft import LoraConfig

    return LoraConfig(r=job["lora_rank"], lora_alpha=job["lora_alpha"], target_modules=LINEAR, task_type="CAUSAL_LM")


def load_for_unsloth(job: dict[str, Any]) -> Any:
    from unsloth import FastLanguageModel

    model, _ = FastLanguageModel.from_pretrained(
        job["model"], max_seq_length=job["max_length"], dtype=DTYPE, load_in_4bit=job["quantize"] == "nf4"
    )
    return FastLanguageModel.get_peft_model(model, job["lora_rank"], LINEAR, job["lora_alpha"])


def trainer_classes(job: dict[str, Any]) -> tuple[Any, Any]:
    import trl

    if job["task"] != "preference":
        return trl.SFTConfig, trl.SFTTrainer
    # It gets the script's own tokens. Its reference is the model with its adapter off.
    tokenized = type("Tokenized", (trl.DPOTrainer,), {"_prepare_dataset": lambda _, rows, *__: rows})
    return trl.DPOConfig, partial(tokenized, peft_config=lora_config(job))


def as_trl_pair(row: dict[str, Any]) -> dict[str, list[int]]:
    """`input_ids` and `labels` hold both sequences, and serve only for counting."""
    (chosen, rejected), labels = row["input_ids"], row["labels"]
    asked = next(place for place, label in enumerate(labels[0]) if label != -100)
    answers = {"prompt_ids": chosen[:asked], "chosen_ids": chosen[asked:], "rejected_ids": rejected[asked:]}
    return answers | {"input_ids": chosen + rejected, "labels": labels[0] + labels[1]}


def train(model: Any, job: dict[str, Any], setting: Setting, steps: list[Rows]) -> dict[str, Any]:
    """The last step is profiled, if the job asks, and not timed."""
    from datasets import Dataset
    from transformers import AutoTokenizer, TrainerCallback

    measured: dict[str, Any] = {"steps": []}

    class Meter(TrainerCallback):
        profile: Any

        def on_train_begin(self, *_: Any, **__: Any) -> None:
            self.began = time.monotonic()

        def on_step_end(self, *_: Any, **__: Any) -> None:
            if GPU:
                torch.cuda.synchronize()
            seconds, done = time.monotonic() - self.began, len(measured["steps"])
            if job["profile"] and done == len(steps) - 1:
                measured["profile"] = end_profile(self.profile)
                return
            peak = torch.cuda.max_memory_allocated() if GPU else 0
            measured["steps"].append({"tokens": tokens_in(steps[done]), "seconds": seconds, "memory": peak})
            if job["timed"] and done == 0:
                tell("alone")
            if job["profile"] and done == len(steps) - 2:
                tell("shared")
                self.profile = start_profile()
            self.began = time.monotonic()

    if setting.padded:  # Rows of like length then share a micro-batch.
        steps = [sorted(rows, key=lambda row: -len(row["input_ids"])) for rows in steps]
    if attention := sys.modules.get("unsloth.utils.attention_dispatch"):
        vars(attention)["HAS_XFORMERS"] = attention.xformers is not None and not setting.without_xformers
        model._unsloth_gradient_checkpointing = False  # It overrules the trainer's setting.
    else:
        model.gradient_checkpointing_disable()
    config_class, trainer_class = trainer_classes(job)
    arguments = config_class(
        output_dir="trainer", per_device_train_batch_size=len(steps[0]) // setting.accumulation_steps,
        gradient_accumulation_steps=setting.accumulation_steps, max_steps=len(steps), bf16=GPU, use_cpu=not GPU,
        learning_rate=job["learning_rate"], gradient_checkpointing=False, optim="adamw_torch_fused",
        padding_free=not setting.padded, max_length=None, save_strategy="no",
        use_liger_kernel=GPU and not (attention or setting.without_liger), train_sampling_strategy="sequential",
        report_to="none", disable_tqdm=True, logging_steps=1000,
    )  # fmt: skip
    trainer = trainer_class(
        model=model, args=arguments, train_dataset=Dataset.from_list([row for rows in steps for row in rows]),
        processing_class=AutoTokenizer.from_pretrained(job["tokenizer"]), callbacks=[Meter()],
    )  # fmt: skip
    if job["task"] == "preference":
        for weight in trainer.model.parameters():
            weight.data = weight.data.to(DTYPE)
    # A trainer may overrule what it was asked, so the first micro-batch is looked at.
    batch = next(iter(trainer.get_train_dataloader()))
    first = steps[0][: arguments.per_device_train_batch_size]
    measured["padding"] = 1 - tokens_in(first) / batch["input_ids"].numel()
    trained = sum(label != -100 for row in first for label in row["labels"])
    counted = batch["labels"] != -100 if "labels" in batch else batch["completion_mask"]
    measured["same_labels"] = int(counted.sum()) == trained
    measured["loss"] = trainer.train().training_loss
    return measured


def tokens_in(rows: Rows) -> int:
    return sum(len(row["input_ids"]) for row in rows)


def attempt(model: Any, job: dict[str, Any], setting: Setting, steps: list[Rows]) -> dict[str, Any]:
    if GPU:
        torch.cuda.reset_peak_memory_stats()
    try:
        measured = train(model or load_for_trl(job), job, setting, steps)
    except Exception as error:
        measured = {"steps": [], "error": "" if isinstance(error, torch.OutOfMemoryError) else traceback.format_exc()}
    tell("shared")
    if model:
        model.zero_grad()
    gc.collect()
    torch.cuda.empty_cache()
    return measured | {"setting": setting.describe(len(steps[0]))}


def measure(peer: str, job: dict[str, Any], steps: list[Rows], warm_up: int) -> None:
    """Each setting gets three steps, of which the first has the most tokens. The fastest then takes the timed ones."""
    if job["task"] == "preference":  # Its trainer changes the model, so each attempt loads its own.
        model, steps = None, [list(map(as_trl_pair, rows)) for rows in steps]
    else:
        model = load_for_unsloth(job) if peer == "unsloth" else load_for_trl(job)
    counted, speeds, tried = steps[warm_up:], {}, []
    typical = sorted(counted, key=lambda rows: abs(tokens_in(rows) - statistics.mean(map(tokens_in, counted))))[:2]
    for setting in SETTINGS[peer]:
        result = attempt(model, job | {"profile": False}, setting, [max(counted, key=tokens_in), *typical])
        speeds[setting] = max((step["tokens"] / step["seconds"] for step in result["steps"][1:]), default=0)
        tried.append(result | {"speed": speeds[setting]})
    tell("tried", tried)
    for setting in sorted(filter(speeds.__getitem__, speeds), key=lambda one: -speeds[one]) * job["timed"]:
        result = attempt(model, job | {"profile": True}, setting, [*steps[warm_up - 1 :], steps[0]])
        packages = peer.partition("-")[0], "torch", "transformers"
        tell("result", result | {"versions": {name: version(name) for name in packages}})
        if result["steps"]:
            break
