"""Every tuning method on every family trains the right weights, under any strategy, and plain libraries load it.

Each family gets LoRA, IA3, biases and norms, and each such pair takes one strategy, in rotation. WORKBENCH_TEST_ALL=1
gives every family every method, under all five.
"""

import re
from itertools import cycle, product

import pytest
import torch
from safetensors.torch import load_file
from support.jobs import EVERYTHING, load_as_the_card_says, train_all, two_ranks
from support.reference import language_batch
from support.tiny import make_rows

from workbench import Spec

METHODS = ["lora", "lora_bias", "lora_norm", "ia3", "ia3_bias", "ia3_norm", "bit_fit", "norm_fit", "lr_decay"]
TARGETS = {"bert": "label", "t5": "label", "mt5": "answer", "gpt2": "", "llama": ""}
STRATEGIES = ["ddp", "fsdp", "zero1", "zero2", "zero3"]
USUAL = {
    "bert": ["lora_norm", "ia3"],
    "t5": ["lora", "ia3_norm", "bit_fit"],
    "mt5": ["lora_norm", "ia3_bias", "lr_decay"],
    "gpt2": ["lora_bias", "ia3_norm"],
    "llama": ["lora_bias", "ia3", "norm_fit", "lr_decay"],
}
PAIRS = [(method, model) for model in TARGETS for method in (METHODS if EVERYTHING else USUAL[model])]
PAIRS = [pair for pair in PAIRS if pair != ("bit_fit", "llama")]  # Llama has no biases.
CASES = [
    (*pair, strategy)
    for pair, strategy in (product(PAIRS, STRATEGIES) if EVERYTHING else zip(PAIRS, cycle(STRATEGIES)))
]
VALIDATION = make_rows(6, seed=1)


@pytest.fixture(scope="module")
def results(tiny, rows_file, tmp_path_factory):
    shared = Spec(
        train=rows_file(8), validation=rows_file(6, seed=1), text="text", dropout=0, generate=False, batch_size=4,
        learning_rate=3e-3, schedule="constant", warmup=0, weight_decay=0, precision="fp32", compile=False,
    )  # fmt: skip

    def spec(method, model):
        tuning = {"lr_decay": 0.5} if method == "lr_decay" else {"tuning": method}
        return shared.replace(model=tiny[model], target=TARGETS[model], **tuning)

    folder = tmp_path_factory.mktemp("tuning")
    alone = {"/".join(pair): spec(*pair) for pair in PAIRS}
    # Checkpointing is on only here, so the comparison also shows that it loses no gradient.
    changes = {"devices": two_ranks(), "micro_batch_size": 1, "activation_checkpointing": True}
    shared_out = {"/".join(case): spec(*case[:2]).replace(strategy=case[2], **changes) for case in CASES}
    return train_all(folder, shared_out, ranks=2, alone=alone)


@torch.no_grad()
def validation_loss(folder, target):
    model, tokenizer = load_as_the_card_says(folder)
    if target != "label":
        return model(**language_batch(model, tokenizer, VALIDATION)).loss.item()
    logits = [model(**tokenizer(row["text"], return_tensors="pt")).logits[0] for row in VALIDATION]
    labels = torch.tensor([model.config.label2id[row["label"]] for row in VALIDATION])
    pooled = torch.stack([row.mean(0) if row.ndim == 2 else row for row in logits])
    return torch.nn.functional.cross_entropy(pooled, labels).item()


@pytest.mark.parametrize(("method", "model", "strategy"), CASES)
def test_matches_one_process_and_reloads(results, method, model, strategy):
    result, alone = results[f"{method}/{model}/{strategy}"], results[f"{method}/{model}"]
    assert result.series("loss") == pytest.approx(alone.series("loss"), abs=1e-4)
    assert result.series("grad_norm") == pytest.approx(alone.series("grad_norm"), rel=1e-3)
    loss = result.events("eval")[-1]["loss"]
    assert loss == pytest.approx(alone.events("eval")[-1]["loss"], abs=1e-4)
    assert validation_loss(result.model, TARGETS[model]) == pytest.approx(loss, abs=1e-4)


def changes(tiny, result, model):
    """How far each weight of the checkpoint has moved, under its name less the prefixes that heads and peft add."""

    def bare(weights):
        prefixes = r"^(base_model\.model\.)?(transformer\.)?|base_layer\."
        return {re.sub(prefixes, "", name): weight for name, weight in weights.items()}

    before, after = bare(load_file(f"{tiny[model]}/model.safetensors")), bare(result.weights)
    moved = {name: (after[name] - before[name]).abs().max().item() for name in before.keys() & after.keys()}
    return {name: distance for name, distance in moved.items() if distance}, after.keys() - before.keys()


@pytest.mark.parametrize(("method", "model"), [pair for pair in PAIRS if pair[0] != "lr_decay"])
def test_trains_what_the_method_names(tiny, results, method, model):
    result = results[f"{method}/{model}"]
    moved, new = changes(tiny, result, model)
    norms = {name for name in moved if re.search("norm|ln_", name, re.IGNORECASE) and name.endswith("weight")}
    biases = {name for name in moved if "bias" in name}
    assert moved.keys() == norms | biases
    assert bool(norms) == ("norm" in method)
    assert bool(biases) == ("_" in method and model != "llama")
    adapter = method.partition("_")[0]
    assert any(adapter in name for name in new) == (adapter in ("lora", "ia3"))
    assert any("classifier" in name for name in new) == (TARGETS[model] == "label")
    start = result.events("start")[0]
    assert 0 < start["trainable_parameters"] < start["parameters"] / 2


def test_lower_layers_learn_slower(tiny, results):
    # Adam moves a weight with a steady gradient by the learning rate at each of the two steps.
    moved, _ = changes(tiny, results["lr_decay/llama"], "llama")
    depths = {"lm_head": 0, "model.norm": 0, "model.layers.1.mlp.up_proj": 1, "model.layers.0.mlp.up_proj": 2}
    for name, depth in (depths | {"model.embed_tokens": 3}).items():
        assert moved[f"{name}.weight"] == pytest.approx(2 * 3e-3 * 0.5**depth, rel=0.05)
