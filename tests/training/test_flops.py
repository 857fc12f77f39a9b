"""The reported TFLOPS against torch's own counter."""

import json

import pytest
import torch
import transformers as tf
from peft import LoraConfig, get_peft_model
from support.jobs import train_all
from support.tiny import write_rows
from torch.utils.flop_counter import FlopCounterMode

from workbench import Spec
from workbench.recipe.runtime.gpu_peaks import peak_tflops

LAYERS, WIDTH, INPUT, OUTPUT, ROWS = 6, 64, 96, 40, 2
SHAPE = {"vocab_size": 384, "hidden_size": WIDTH, "num_attention_heads": 4, "num_hidden_layers": LAYERS}
WIDE = SHAPE | {"intermediate_size": 160}
CASES = {
    "decoder": ("gpt2", SHAPE, "", tf.AutoModelForCausalLM),
    "encoder": ("bert", WIDE, "label", tf.AutoModelForSequenceClassification),
    "encoder_decoder": (
        "t5",
        SHAPE | {"d_kv": 16, "d_ff": 160, "num_decoder_layers": 4},
        "answer",
        tf.AutoModelForSeq2SeqLM,
    ),
    "lora": ("llama", WIDE | {"num_key_value_heads": 2}, "", tf.AutoModelForCausalLM),
}


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    folder = tmp_path_factory.mktemp("flops")
    rows = [{"text": letter * (INPUT - 1), "answer": letter * (OUTPUT - 1), "label": letter} for letter in "ab"]
    # The batch is half filler, and checkpointing recomputes: neither may be counted.
    shared = Spec(
        init="random", tokenizer="bytes", train=write_rows(folder / "rows.jsonl", rows), text="text", batch_size=4,
        validation_share=0, activation_checkpointing=True, compile=False,
    )  # fmt: skip
    specs = {
        name: shared.replace(
            model=model, model_overrides=shape, target=target, tuning="lora" if name == "lora" else "full"
        )
        for name, (model, shape, target, _) in CASES.items()
    }
    specs["encoder_decoder"] = specs["encoder_decoder"].replace(task="seq2seq")
    return train_all(folder, specs)


@pytest.mark.parametrize("name", CASES)
def test_agrees_with_torchs_counter(results, name):
    _, _, target, auto = CASES[name]
    # Eager attention, since the counter silently omits the CPU's fused kernel.
    model = auto.from_config(tf.AutoConfig.from_pretrained(results[name].model), attn_implementation="eager")
    if name == "lora":
        model = get_peft_model(model, LoraConfig(r=8, target_modules="all-linear"))
    ids = torch.full((ROWS, INPUT), 5)
    labels = {"": ids, "label": torch.zeros(ROWS, dtype=torch.long), "answer": ids[:, :OUTPUT].clone()}[target]
    with FlopCounterMode(display=False) as counter:
        model(input_ids=ids, labels=labels).loss.backward()
    # The counter takes causal attention whole, and we take half of it.
    layers, length = {"encoder": (0, 0), "encoder_decoder": (4, OUTPUT)}.get(name, (LAYERS, INPUT))
    expected = counter.get_total_flops() - ROWS * layers * 12 * WIDTH * length**2 / 2
    step = results[name].events("step")[0]
    assert step["tflops"] * 1e12 * step["seconds"] == pytest.approx(expected, rel=0.05), json.dumps(step)
    assert step["tokens_per_second"] * step["seconds"] == pytest.approx(ROWS * (INPUT + OUTPUT * (target == "answer")))


@pytest.mark.parametrize(
    ("name", "peak"),
    [("NVIDIA H100 80GB HBM3", 989), ("NVIDIA H100 PCIe", 756), ("NVIDIA A10", 125), ("NVIDIA A100-SXM4-80GB", 312),
     ("NVIDIA RTX A1000", None), ("NVIDIA GeForce RTX 4090 Laptop GPU", None), ("CPU", None)],
)  # fmt: skip
def test_an_unknown_device_has_no_peak(name, peak):
    assert peak_tflops(name) == peak
