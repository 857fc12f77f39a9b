"""LoRA's targets, dropout and variants, against plain peft."""

import json

import pytest
import torch
from peft import LoraConfig, get_peft_model, get_peft_model_state_dict
from support.jobs import train_all, two_ranks
from support.reference import language_batch, load_language_model
from support.tiny import make_rows
from transformers import AutoModelForCausalLM, AutoTokenizer

from workbench import Spec, plan

ROWS = make_rows(4)
# The workbench's settings, and peft's for the same.
CASES = {
    "targets": (
        "llama",
        {"lora_targets": ["q_proj", "1.mlp.up_proj"]},
        {"target_modules": ["q_proj", "1.mlp.up_proj"]},
    ),
    "rslora": ("llama", {"lora_variant": "rslora"}, {"use_rslora": True}),
    "dora": ("llama", {"lora_variant": "dora"}, {"use_dora": True}),
    "merged dora": ("gpt2", {"lora_variant": "dora", "merge": True}, {"use_dora": True, "fan_in_fan_out": True}),
}


@pytest.fixture(scope="module")
def spec(tiny, rows_file):
    return Spec(
        model=tiny["llama"], train=rows_file(4), validation=rows_file(4), text="text", target="", tuning="lora",
        dropout=0, batch_size=4, max_steps=3, eval_every=3, learning_rate=3e-3, schedule="constant", warmup=0,
        weight_decay=0, clip=0, generate=False, precision="fp32", compile=False,
    )  # fmt: skip


@pytest.fixture(scope="module")
def results(spec, tiny, tmp_path_factory):
    specs = {name: spec.replace(model=tiny[model], **settings) for name, (model, settings, _) in CASES.items()}
    specs["dropout"] = specs["rslora"].replace(lora_dropout=0.5)
    return train_all(tmp_path_factory.mktemp("lora"), specs)


@torch.no_grad()
def saved_loss(result):
    model, tokenizer = (auto.from_pretrained(result.model) for auto in (AutoModelForCausalLM, AutoTokenizer))
    return model(**language_batch(model, tokenizer, ROWS)).loss.item()


@pytest.mark.parametrize("case", CASES)
def test_trains_and_saves_as_plain_peft_does(results, spec, tiny, case):
    name, settings, options = CASES[case]
    torch.manual_seed(spec.seed)
    base, tokenizer = load_language_model(tiny[name])
    model = get_peft_model(base, LoraConfig(r=8, lora_alpha=16, **{"target_modules": "all-linear"} | options)).eval()
    optimizer, losses = torch.optim.AdamW(model.parameters(), spec.learning_rate, weight_decay=0), []
    for _ in range(4):
        loss = model(**language_batch(base, tokenizer, ROWS)).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    assert [*results[case].series("loss"), saved_loss(results[case])] == pytest.approx(losses, abs=1e-4)
    if not settings.get("merge"):
        ours, theirs = results[case].weights, get_peft_model_state_dict(model)
        assert {key.removesuffix(".weight") for key in ours} == {key.removesuffix(".weight") for key in theirs}


def test_lora_dropout_acts_in_training_alone_whatever_the_models_dropout(results):
    result, (first, second, _) = results["dropout"], results["rslora"].series("loss")
    assert result.series("loss")[0] == pytest.approx(first, abs=1e-5)  # The adapter starts at zero.
    assert result.series("loss")[1] != pytest.approx(second, abs=1e-4)
    assert saved_loss(result) == pytest.approx(result.events("eval")[-1]["loss"], abs=1e-4)
    assert json.loads((result.model / "adapter_config.json").read_text())["lora_dropout"] == 0.5


@pytest.mark.parametrize("wrong", ["query", "proj", "lm_head", "embed_tokens"])
def test_a_target_that_matches_no_layer_is_refused_with_the_models_names(spec, wrong):
    (error,) = (p.message for p in plan(spec.replace(lora_targets=["q_proj", wrong])).problems if p.severity == "error")
    assert f"lora_targets names {wrong}," in error
    assert "q_proj, k_proj, v_proj, o_proj, gate_proj, up_proj, down_proj" in error


def test_loras_keys_are_not_ignored_in_silence(spec):
    settings = {"lora_targets": ["q_proj"], "lora_dropout": 0.1, "lora_variant": "dora"}
    problems = [p for p in plan(spec.replace(tuning="ia3", **settings)).problems if "has no effect" in p.message]
    assert [p.fix for p in problems] == [{"lora_targets": []}, {"lora_dropout": 0.0}, {"lora_variant": "plain"}]


@pytest.mark.slow
def test_dora_matches_one_process_when_sharded_or_quantized_and_is_else_refused(spec, tmp_path):
    alone = {kind: spec.replace(lora_variant="dora", quantize=kind) for kind in ("none", "nf4")}
    sharing = {"devices": two_ranks(), "micro_batch_size": 1, "activation_checkpointing": True}
    cases = [("none", "fsdp"), ("nf4", "fsdp"), ("none", "zero3")]
    if torch.cuda.is_available():
        alone["int8"] = alone["nf4"].replace(quantize="int8", precision="bf16")
        cases.append(("nf4", "zero3"))
    else:
        for changes in ({"quantize": "int8"}, {"strategy": "zero3"}):
            assert any("On a CPU, DoRA" in p.message and p.fix for p in plan(alone["nf4"].replace(**changes)).problems)
    specs = {f"{kind}/{strategy}": alone[kind].replace(strategy=strategy, **sharing) for kind, strategy in cases}
    results = train_all(tmp_path, specs, ranks=2, alone=alone)
    for name in specs:
        assert results[name].series("loss") == pytest.approx(results[name.split("/")[0]].series("loss"), abs=1e-4)
    for name in alone:
        assert results[name].series("loss")[-1] < results[name].series("loss")[0]
