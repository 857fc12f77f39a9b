"""Hugging Face's Trainer on the model and the rows of an exported script. Prints one line of JSON last.

python benchmarks/speed_peer.py TRAIN.py VARIANT ROWS_A_PASS STEPS [DEEPSPEED_CONFIG]
"""

import json
import runpy
import sys
import time
from pathlib import Path
from typing import Any

import psutil
import torch
from transformers import DataCollatorForSeq2Seq, DataCollatorWithPadding, Trainer, TrainerCallback, TrainingArguments

GPU = torch.cuda.is_available()
VARIANTS: dict[str, dict[str, Any]] = {
    "plain": {},
    "compiled": {"torch_compile": True},
    "liger": {"use_liger_kernel": True},
    "checkpointed": {"gradient_checkpointing": True},
    "deepspeed": {"gradient_checkpointing": True},
}


class Meter(TrainerCallback):
    """Counts as the script does: real input tokens, and an encoder-decoder's target tokens too."""

    def __init__(self, counts_targets: bool) -> None:
        self.counts_targets = counts_targets
        self.steps: list[dict[str, float]] = []
        self.tokens: list[torch.Tensor] = []

    def count(self, batch: dict[str, torch.Tensor]) -> None:
        self.tokens.append(batch["attention_mask"].sum())
        if self.counts_targets:
            self.tokens.append((batch["labels"] != -100).sum())

    def on_train_begin(self, *_: Any, **__: Any) -> None:
        self.began = time.monotonic()

    def on_step_end(self, *_: Any, **__: Any) -> None:
        tokens, self.tokens = int(torch.stack(self.tokens).sum()), []  # This waits for the GPU.
        memory = torch.cuda.max_memory_allocated() if GPU else psutil.Process().memory_info().rss
        self.steps.append({"tokens": tokens, "seconds": time.monotonic() - self.began, "memory": memory})
        if GPU:
            torch.cuda.reset_peak_memory_stats()
        self.began = time.monotonic()


def train(script: Path, variant: str, rows: int, steps: int, deepspeed: str | None) -> list[dict[str, float]]:
    code = runpy.run_path(str(script))
    cfg, task = code["Config"](), code["JOB"]["task"]
    tokenizer, table = code["build_tokenizer"](cfg), code["load_splits"](cfg)[0]
    examples = code["encode_all"](cfg, tokenizer, table)
    meter, collate = (
        Meter(task == "seq2seq"),
        DataCollatorWithPadding if task == "classification" else DataCollatorForSeq2Seq,
    )

    class Counting(Trainer):
        def compute_loss(self, model: Any, inputs: Any, *arguments: Any, **options: Any) -> Any:
            meter.count(inputs)
            if task == "classification":  # transformers has no pooled classifier on T5's encoder alone.
                return code["row_losses"](model, inputs).mean()
            return super().compute_loss(model, inputs, *arguments, **options)

    arguments = TrainingArguments(
        str(script.parent / "trainer"), per_device_train_batch_size=rows, max_steps=steps, bf16=GPU, use_cpu=not GPU,
        gradient_accumulation_steps=cfg.batch_size // rows, learning_rate=cfg.learning_rate, save_strategy="no",
        weight_decay=cfg.weight_decay, report_to="none", disable_tqdm=True, remove_unused_columns=False,
        deepspeed=deepspeed if variant == "deepspeed" else None, **VARIANTS[variant],
    )  # fmt: skip
    model, dataset = code["build_model"](cfg), examples.remove_columns("targets")
    Counting(model, arguments, collate(tokenizer), dataset, callbacks=[meter]).train()
    return meter.steps


if __name__ == "__main__":
    file, name, micro_batch, count, *config = sys.argv[1:]
    print(json.dumps(train(Path(file), name, int(micro_batch), int(count), next(iter(config), None))))
