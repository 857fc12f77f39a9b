"""LoRA and nf4 on the stacked experts of mixture-of-experts models."""

import json
import shutil

import pytest
import torch
from support.families import auto_class, plain_loss, save_family
from support.jobs import EVERYTHING, assert_same_run, load_as_the_card_says, read_csv, train_all, two_ranks
from support.tiny import make_rows

from workbench import Run, Spec, plan

pytestmark = pytest.mark.slow

NF4 = {"quantize": "nf4", "activation_checkpointing": True}
FAMILIES = {
    "qwen3_moe": {},
    "mixtral": {"lora_targets": ["experts.down_proj"], "lora_variant": "rslora"},
    "gpt_oss": {"tuning": "lora_bias", "lora_rank": 3},
    "qwen2_moe": {"lora_dropout": 0.1},
    "qwen2_moe/attention": {"lora_targets": ["q_proj", "shared_expert.down_proj"]},
    "qwen3_moe/merged": {"merge": True},
}
SHARDED = {
    "qwen3_moe/zero3": {"strategy": "zero3", "activation_checkpointing": True},
    "qwen3_moe/nf4/fsdp": NF4 | {"strategy": "fsdp"},
    "qwen3_moe/nf4/zero3": NF4 | {"strategy": "zero3"},
}
if EVERYTHING:
    SHARDED |= {f"qwen3_moe/{name}": {"strategy": name} for name in ("ddp", "fsdp", "zero1", "zero2")}
    SHARDED |= {f"qwen3_moe/nf4/{name}": NF4 | {"strategy": name} for name in ("ddp", "zero1", "zero2")}
    SHARDED |= {"qwen3_moe/nf4/kept": {"quantize": "nf4", "strategy": "zero3"}}


@pytest.fixture(scope="module")
def specs(rows_file, tmp_path_factory):
    folder, cases = tmp_path_factory.mktemp("experts"), FAMILIES | SHARDED | {"qwen3_moe/nf4": NF4}
    models = {family: save_family(folder / family, family) for family in {case.split("/")[0] for case in cases}}
    shared = Spec(
        train=rows_file(4), validation=rows_file(4), text="text", target="answer", prompt="{text}\n", batch_size=4,
        max_steps=2, learning_rate=0.01, warmup=0, generate=False, precision="fp32", compile=False, tokenizer="bytes",
        tuning="lora", strategy="ddp", adam_epsilon=1e-4, max_target_length=4,
    )  # fmt: skip
    specs = {case: shared.replace(model=models[case.split("/")[0]], **changes) for case, changes in cases.items()}
    specs |= {case: specs[case].replace(devices=two_ranks()) for case in SHARDED}
    return specs | {case: specs[case].replace(generate=True, test=rows_file(4)) for case in specs if "/nf4" in case}


@pytest.fixture(scope="module")
def results(specs, tmp_path_factory):
    alone = {case: spec for case, spec in specs.items() if case not in SHARDED}
    return train_all(tmp_path_factory.mktemp("runs"), {case: specs[case] for case in SHARDED}, 2, alone=alone)


@pytest.mark.parametrize("case", FAMILIES)
def test_plain_peft_computes_what_training_did(specs, results, case):
    result, model = results[case], load_as_the_card_says(results[case].model)[0]
    loss = pytest.approx(result.events("eval")[-1]["loss"], abs=1e-5)
    assert plain_loss(model, make_rows(4)) == loss
    if specs[case].merge:
        base = auto_class("qwen3_moe").from_pretrained(specs[case].model).state_dict()
        assert not [name for name in base if ".experts." in name and base[name].equal(model.state_dict()[name])]
        return
    trained = {name for name, weight in result.weights.items() if ".experts." in name and weight.any()}
    per_block = {"mixtral": 1, "qwen2_moe/attention": 0}.get(case, 2)
    assert sum("lora_B" in name for name in trained) == 4 * per_block
    loaded = {name.replace(".default", ""): weight for name, weight in model.named_parameters() if "lora_" in name}
    torch.testing.assert_close(loaded, {name: weight for name, weight in result.weights.items() if "lora_" in name})
    assert plain_loss(model.merge_and_unload(), make_rows(4)) == loss


@pytest.mark.parametrize("case", SHARDED)
def test_every_strategy_trains_alike(results, case):
    assert_same_run(results[case], results["qwen3_moe/nf4" if "/nf4" in case else "qwen3_moe"], 1e-4)


def test_the_plan_says_what_is_left_out(specs, tmp_path):
    def said(**changes):
        problems = plan(specs["qwen3_moe"].replace(**changes)).problems
        return " ".join(problem.message for problem in problems if "xperts" in problem.message)

    assert not said() + said(quantize="nf4") + said(tuning="full")
    assert "no DoRA for them" in said(lora_variant="dora")
    assert "int8 takes only linear layers" in said(quantize="int8")
    assert "add experts.gate_up_proj and experts.down_proj to lora_targets" in said(lora_targets=["q_proj"])
    assert "IA3 has none for them" in said(model=specs["mixtral"].model, tuning="ia3")
    assert "this architecture's own" in said(model=save_family(tmp_path, "llama4_text"))
