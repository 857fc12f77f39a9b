"""The set-ups on which the planner is measured. Weights are random, which changes nothing about memory."""

import json
import random
from pathlib import Path
from typing import Any

from random_models import write_model

from workbench import Spec


def _shape(kind: str, width: int, inner: int, layers: int, heads: int, **more: Any) -> tuple[str, dict[str, Any]]:
    sizes = {"hidden_size": width, "intermediate_size": inner, "num_hidden_layers": layers}
    return kind, sizes | {"num_attention_heads": heads} | more


def _t5(kind: str, width: int, inner: int, layers: int, heads: int) -> tuple[str, dict[str, Any]]:
    sizes = {"d_model": width, "d_ff": inner, "num_layers": layers, "num_decoder_layers": layers, "num_heads": heads}
    return kind, sizes | {"feed_forward_proj": "gated-gelu", "tie_word_embeddings": False}


TIED = {"tie_word_embeddings": True}
MODELS = {
    "GPT-2": ("gpt2", {}),
    "GPT-2 medium": ("gpt2", {"n_layer": 24, "n_embd": 1024, "n_head": 16}),
    "GPT-2 XL": ("gpt2", {"n_layer": 48, "n_embd": 1600, "n_head": 25}),
    "SmolLM2 360M": _shape("llama", 960, 2560, 32, 15, num_key_value_heads=5, vocab_size=49152, **TIED),
    "Llama 3.2 1B": _shape("llama", 2048, 8192, 16, 32, num_key_value_heads=8, vocab_size=128256, **TIED),
    "Qwen2 0.5B": _shape("qwen2", 896, 4864, 24, 14, num_key_value_heads=2, **TIED),
    "Gemma 2, 8 layers": _shape("gemma2", 1024, 4096, 8, 4, num_key_value_heads=2, vocab_size=128000),
    "Mixtral, 6 layers": _shape("mixtral", 768, 2048, 6, 12, num_key_value_heads=4),
    "Pythia 410M": _shape("gpt_neox", 1024, 4096, 24, 16),
    "OPT 125M": ("opt", {}),
    "BERT base": ("bert", {}),
    "BERT large": _shape("bert", 1024, 4096, 24, 16),
    "RoBERTa large": _shape("roberta", 1024, 4096, 24, 16),
    "DeBERTa v2 base": _shape("deberta-v2", 768, 3072, 12, 12, pooler_hidden_size=768),
    "ModernBERT base": ("modernbert", {}),
    "Flan-T5 base": _t5("t5", 768, 2048, 12, 12),
    "Flan-T5 large": _t5("t5", 1024, 2816, 24, 16),
    "mT5 small": _t5("mt5", 512, 1024, 8, 6),
    "M2M100 418M": ("m2m_100", {}),
    "BART large": ("bart", {}),
    "Qwen3 0.6B": _shape("qwen3", 1024, 3072, 28, 16, num_key_value_heads=8, head_dim=128, **TIED),
    "Mistral, 8 layers": _shape("mistral", 1536, 5376, 8, 12, num_key_value_heads=4, sliding_window=256),
    "Phi-3, 8 layers": _shape("phi3", 1280, 3584, 8, 20),
    "OLMo 2, 10 layers": _shape("olmo2", 1024, 4096, 10, 8, vocab_size=100352),
}
LLAMA = {"model_type": "llama", **MODELS["Llama 3.2 1B"][1]}
LORA, CHECKPOINTED, COMPILED = {"tuning": "lora"}, {"activation_checkpointing": True}, {"compile": True}
FP16, FP32 = {"precision": "fp16"}, {"precision": "fp32"}
OFFLOADED, EIGHT_BIT = {"activation_checkpointing": "offload"}, {"optimizer": "adamw_8bit"}
SHARED_GPU = {"devices": [0, 0]}

# The model; what it learns; strategy/offload; micro-batch size, tokens per row and accumulation steps; other keys.
Row = tuple[str, str, str, tuple[int, int, int], dict[str, Any]]
CALIBRATION: list[Row] = [
    ("GPT-2", "text", "ddp/none", (4, 1024, 1), {}),
    ("GPT-2", "text", "ddp/none", (8, 1024, 2), COMPILED),
    ("GPT-2", "rows", "ddp/none", (2, 1024, 2), FP32),
    ("GPT-2", "text", "ddp/none", (8, 1024, 4), FP16 | COMPILED),
    ("GPT-2", "text", "fsdp/none", (8, 1024, 4), COMPILED),
    ("GPT-2 XL", "text", "ddp/none", (8, 1024, 4), COMPILED),
    ("GPT-2 XL", "text", "ddp/none", (16, 1024, 2), COMPILED),
    ("SmolLM2 360M", "rows", "ddp/none", (4, 1024, 1), CHECKPOINTED),
    ("SmolLM2 360M", "rows", "ddp/none", (4, 1024, 1), LORA | COMPILED),
    ("SmolLM2 360M", "text", "fsdp/none", (2, 1024, 2), {}),
    ("SmolLM2 360M", "text", "zero2/none", (1, 1024, 2), {}),
    ("SmolLM2 360M", "text", "zero3/none", (2, 1024, 2), {}),
    ("GPT-2 medium", "text", "fsdp/none", (1, 512, 1), SHARED_GPU),
    ("GPT-2 medium", "text", "fsdp/all", (4, 1024, 2), CHECKPOINTED),
    ("GPT-2 medium", "text", "zero1/none", (1, 512, 2), SHARED_GPU),
    ("GPT-2 medium", "text", "zero1/none", (1, 1024, 2), FP16),
    ("GPT-2 medium", "text", "zero1/optimizer", (1, 1024, 2), {}),
    ("GPT-2 medium", "text", "zero2/none", (1, 512, 1), SHARED_GPU),
    ("GPT-2 medium", "text", "zero2/optimizer", (2, 1024, 2), {}),
    ("GPT-2 medium", "text", "zero3/none", (1, 512, 1), SHARED_GPU),
    ("Llama 3.2 1B", "text", "ddp/none", (1, 1024, 1), LORA | {"quantize": "nf4"}),
    ("Llama 3.2 1B", "text", "ddp/none", (1, 1024, 1), LORA | {"quantize": "int8"}),
    ("Llama 3.2 1B", "text", "ddp/none", (1, 1024, 1), LORA),
    ("Llama 3.2 1B", "text", "zero3/all", (1, 1024, 1), LORA | CHECKPOINTED),
    ("Mixtral, 6 layers", "text", "ddp/none", (4, 1024, 1), {}),
    ("BERT large", "labels", "ddp/none", (16, 256, 1), {}),
    ("BERT large", "labels", "zero3/none", (16, 256, 1), LORA),
    ("BERT large", "labels", "zero2/none", (4, 256, 2), FP32),
    ("BERT base", "labels", "ddp/none", (16, 256, 3), COMPILED | SHARED_GPU),
    ("BERT base", "labels", "zero3/nvme", (16, 256, 1), {}),
    ("Flan-T5 base", "answers", "ddp/none", (4, 512, 1), {}),
    ("Flan-T5 base", "answers", "ddp/none", (16, 512, 1), COMPILED | CHECKPOINTED),
    ("Flan-T5 base", "answers", "zero3/optimizer", (4, 256, 2), {}),
    ("Flan-T5 large", "labels", "fsdp/none", (8, 256, 1), LORA | SHARED_GPU),
    ("mT5 small", "answers", "zero3/all", (1, 512, 2), CHECKPOINTED),
]
# Scored only once the planner was fixed.
HELD_OUT: list[Row] = [
    ("Qwen2 0.5B", "rows", "ddp/none", (2, 1024, 2), COMPILED),
    ("Gemma 2, 8 layers", "text", "ddp/none", (2, 1024, 1), CHECKPOINTED),
    ("Llama 3.2 1B", "text", "ddp/none", (2, 2048, 2), LORA | CHECKPOINTED | COMPILED),
    ("OPT 125M", "text", "zero2/none", (4, 1024, 4), COMPILED),
    ("Pythia 410M", "text", "zero3/all", (2, 1024, 1), {}),
    ("Pythia 410M", "rows", "zero1/none", (2, 1024, 2), {}),
    ("DeBERTa v2 base", "labels", "ddp/none", (8, 512, 1), {}),
    ("RoBERTa large", "labels", "fsdp/none", (16, 256, 1), COMPILED),
    ("BERT large", "labels", "zero2/optimizer", (16, 256, 2), FP16),
    ("ModernBERT base", "labels", "ddp/none", (8, 1024, 1), {"tuning": "norm_fit"}),
    ("Flan-T5 large", "labels", "zero3/all", (32, 128, 1), {}),
    ("M2M100 418M", "answers", "zero2/optimizer", (16, 128, 1), {}),
    ("BART large", "answers", "ddp/none", (4, 512, 2), FP16 | CHECKPOINTED),
    ("mT5 small", "answers", "ddp/none", (4, 512, 1), LORA | COMPILED),
    ("Flan-T5 base", "answers", "fsdp/none", (8, 512, 1), CHECKPOINTED | SHARED_GPU),
    ("Flan-T5 base", "answers", "fsdp/all", (4, 512, 2), {}),
    ("Flan-T5 base", "short rows", "ddp/none", (64, 128, 1), COMPILED),
]
# Held out too: packed rows, offloaded activations and adamw_8bit. "chats" train only their answers.
PACKED: list[Row] = [
    ("Qwen3 0.6B", "chats", "ddp/none", (16, 1024, 1), LORA | COMPILED),
    ("Mistral, 8 layers", "uneven", "fsdp/none", (8, 1024, 2), COMPILED),
    ("Llama 3.2 1B", "chats", "ddp/none", (16, 1024, 1), LORA | COMPILED | {"quantize": "nf4"}),
    ("Phi-3, 8 layers", "chats", "zero2/none", (16, 768, 2), {}),
    ("OLMo 2, 10 layers", "uneven", "ddp/none", (32, 1024, 1), CHECKPOINTED | {"validation_share": 0}),
    ("SmolLM2 360M", "uneven", "zero3/none", (8, 512, 1), LORA | SHARED_GPU),
    ("Qwen3 0.6B", "text", "ddp/none", (1, 8192, 1), LORA | COMPILED | OFFLOADED),
    ("Phi-3, 8 layers", "uneven", "ddp/none", (32, 1024, 1), OFFLOADED),
    ("Qwen3 0.6B", "uneven", "ddp/none", (16, 1024, 2), COMPILED | EIGHT_BIT),
    ("OLMo 2, 10 layers", "text", "fsdp/none", (2, 1024, 1), EIGHT_BIT | SHARED_GPU),
]
TABLES = {"calibration": CALIBRATION, "held-out": HELD_OUT, "packed": PACKED}


def name_of(row: Row) -> str:
    model, learns, layout, (rows, length, accumulation_steps), more = row
    words = {"devices": "2 ranks", "validation_share": "no validation"}
    notes = [words.get(key, key.rpartition("_")[2] if value is True else value) for key, value in more.items()]
    kinds = {
        "labels": ["classifier"],
        "short rows": ["classifier", "packed"],
        "uneven": ["uneven"],
        "chats": ["answers"],
    }
    notes = kinds.get(learns, []) + notes
    return " | ".join(
        [model, layout.removesuffix("/none"), f"{rows} × {length} × {accumulation_steps}", ", ".join(notes)]
    )


def write_data(folder: Path) -> None:
    """Most rows are longer than any limit here, and a few are short, so that micro-batches hold padding."""
    line = "The river runs under the old stone bridge, and never sleeps. "
    (folder / "text.txt").write_text((line + "\n") * 6000)
    lengths = [1 if index % 8 == 7 else 40 for index in range(320)]
    rows = [{"text": line * n, "answer": line * n, "label": "ab"[i % 2]} for i, n in enumerate(lengths)]
    (folder / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    short = [{"text": (line * 2)[: 10 + i * 37 % 100], "label": "ab"[i % 2]} for i in range(320)]
    (folder / "short.jsonl").write_text("".join(json.dumps(row) + "\n" for row in short))
    draw, text = random.Random(0), line * 20
    sizes = [(round(draw.lognormvariate(4.2, 0.7)), round(draw.lognormvariate(4.8, 0.9))) for _ in range(320)]
    uneven = [{"question": text[:asked], "answer": text[:answered]} for asked, answered in sizes]
    (folder / "uneven.jsonl").write_text("".join(json.dumps(row) + "\n" for row in uneven))


def spec_of(row: Row, folder: Path) -> Spec:
    """Three steps, with a validation among them. Uneven rows get a whole epoch, so that its fullest step is met."""
    model, learns, layout, (rows, length, accumulation_steps), more = row
    kind, overrides = MODELS[model]
    strategy, offload = layout.split("/")
    spec = Spec(model=kind, model_overrides=overrides, init="random", tokenizer="bytes")
    if model == "Llama 3.2 1B":  # Only weights that load can be quantized.
        spec = Spec(model=folder / "llama", tokenizer="bytes")
    data: dict[str, Any] = {"train": folder / "text.txt"}
    if learns == "short rows":
        data = {"train": folder / "short.jsonl", "text": "text", "target": "label"}
    elif learns in ("uneven", "chats"):
        columns = {"text": "question", "target": "answer"} if learns == "chats" else {"text": "answer", "target": ""}
        data = {"train": folder / "uneven.jsonl", **columns}
    elif learns != "text":
        target = {"rows": "", "labels": "label", "answers": "answer"}[learns]
        data = {"train": folder / "rows.jsonl", "text": "text", "target": target}
    batch_size = rows * accumulation_steps * len(more.get("devices", [0]))
    steps = -(-320 // batch_size) if learns in ("uneven", "chats") else 3
    return spec.replace(
        **data, strategy=strategy, offload=offload, micro_batch_size=rows, max_length=length, batch_size=batch_size,
        max_steps=steps, eval_every=None if "validation_share" in more else steps - 1, generate=False,
        **{"precision": "bf16", "compile": False, "activation_checkpointing": False, "devices": 1} | more,
    )  # fmt: skip


def save_llama(folder: Path, with_weights: bool) -> None:
    write_model(folder / "llama", LLAMA, with_weights)
