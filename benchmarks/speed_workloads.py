"""The workloads of speed.py and convergence.py. Their weights are random, and their shapes those of the real models."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from random_models import SMALL

from workbench import Spec
from workbench.models.shapes import SHAPES

PAIR_TOKENIZER = "google/mt5-xl"
LLAMA_8B = SHAPES["meta-llama/Meta-Llama-3-8B"]
ON_DISK = {"llama-8b": LLAMA_8B, "llama-1b": SHAPES["meta-llama/Llama-3.2-1B"]}


@dataclass(frozen=True)
class Workload:
    spec: Spec
    # Variants of Trainer as speed_peer.py names them, and the micro-batches to try: around the most that fit an H100.
    # Or the libraries of speed_tuners.py, which have lists of their own.
    peers: dict[str, list[int]]
    steps: int = 8
    warm_up: int = 2  # Steps that are not counted, since they may compile.
    on_disk: str = ""  # A model of ON_DISK, which is saved first and then loaded as a pretrained one.


def shaped(name: str, **changes: Any) -> dict[str, Any]:
    shape = SHAPES[name] | changes
    return {"model": shape.pop("model_type"), "model_overrides": shape}


def alpaca(data: Path, tokenizer: str) -> Spec:
    """LoRA on conversations of uneven length."""
    return Spec(
        train=data / "alpaca/alpaca_en_demo.json", tokenizer=tokenizer, tuning="lora", lora_rank=16, max_length=1024,
        batch_size=32, validation_share=0,
    )  # fmt: skip


def full_rows(data: Path) -> Spec:
    """Rows of running text are full whatever the tokenizer, so these need no download."""
    return Spec(train=data / "tinyshakespeare/input.txt", tokenizer="bytes", max_length=2048, validation_share=0)


def tuning_workloads(data: Path, tokenizer: str) -> dict[str, Workload]:
    lora, peers = alpaca(data, tokenizer), {"trl": list[int](), "unsloth": list[int]()}
    eight_bit = full_rows(data).replace(optimizer="adamw_8bit", batch_size=16)
    pairs = lora.replace(train=data / "preference/dpo_en_demo.json", batch_size=16)
    return {
        "lora": Workload(lora, peers, 30, 10, on_disk="llama-8b"),
        "nf4": Workload(lora.replace(quantize="nf4"), peers, 30, 10, on_disk="llama-8b"),
        "adamw-8bit": Workload(eight_bit, {}, 4, 2, on_disk="llama-8b"),
        "dpo": Workload(pairs, {"trl-dpo": []}, 18, 3, on_disk="llama-1b"),
    }


def workloads(data: Path, pair_tokenizer: str = PAIR_TOKENIZER) -> dict[str, Workload]:
    scratch = Spec(init="random", validation_share=0, learning_rate=1e-4)
    text = full_rows(data).replace(init="random", learning_rate=1e-4)
    gpt2 = text.replace(**shaped("openai-community/gpt2-xl"), max_length=1024, batch_size=32)
    llama = text.replace(**shaped("meta-llama/Llama-3.2-1B"), max_length=2048, batch_size=16)
    mt5 = text.replace(**shaped("google/mt5-xl"), max_length=512, max_target_length=512, batch_size=16)
    pairs = scratch.replace(
        **shaped("google/mt5-xl"), train=data / "pawsx/dev-en.tsv", tokenizer=pair_tokenizer, task="classification",
        tuning="lora", max_length=128, batch_size=64,
    )  # fmt: skip
    large = gpt2.replace(**shaped("openai-community/gpt2-xl", n_layer=52, n_embd=3072, n_head=24), batch_size=256)
    large = large.replace(strategy="zero2", offload="optimizer")
    return {
        "gpt2-xl": Workload(gpt2, {"plain": [8, 4], "compiled": [16, 8]}),
        "gpt2-xl-no-dropout": Workload(gpt2.replace(dropout=0), {}),
        "llama-1b": Workload(llama, {"plain": [8, 4], "compiled": [16, 8], "liger": [16, 8]}),
        "llama-1b-fp8": Workload(llama.replace(precision="fp8"), {}),  # Its peers are those of llama-1b.
        # Step 8 holds the text's short last row, for whose mask the blocks compile again. A profile ends before it.
        "mt5-xl": Workload(mt5, {"plain": [2, 1], "checkpointed": [8, 4], "compiled": [4, 2]}, steps=5),
        "mt5-xl-lora": Workload(pairs, {"plain": [64, 32], "compiled": [64]}, steps=60, warm_up=10),
        "gpt2-6b": Workload(large, {"deepspeed": [64, 32]}, 3, 1),
    }


def shrunk(spec: Spec) -> Spec:
    """For a CPU: 4 layers of width 256, and 16 rows of at most 128 tokens a step."""
    if spec.init == "pretrained":  # Its shape was shrunk as it was saved.
        if spec.optimizer == "adamw_8bit":  # It computes in bf16, at which most CPUs are very slow.
            return spec.replace(max_length=8, batch_size=1, max_rows=100)
        return spec.replace(max_length=64, batch_size=min(spec.batch_size, 8))
    shape = spec.model_overrides | SMALL[spec.model] | {"vocab_size": 4096 if spec.tokenizer == "bytes" else 32128}
    shape |= {"bos_token_id": 1, "eos_token_id": 1}
    return spec.replace(model_overrides=shape, max_length=128, max_target_length=128, batch_size=16)
