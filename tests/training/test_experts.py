"""LoRA and nf4 on the stacked experts of mixture-of-experts models."""

import json
import re
import shutil

import pytest
import torch
from bitsandbytes.functional import dequantize_4bit, quantize_4bit
from support.families import auto_class, plain_loss, save_family
from support.jobs import EVERYTHING, Result, assert_same_run, load_as_the_card_says, read_csv, train_all, two_ranks
from support.launching import Launch
from support.tiny import make_rows

from workbench import Spec, plan
from workbench.hardware import Hardware
from workbench.planning.planner import plan_on
from workbench.results import scoring
from workbench.results.served import Served
from workbench.runs.trained.subjects import subject_of

pytestmark = pytest.mark.slow

NF4 = {"quantize": "nf4", "activation_checkpointing": True}
FAMILIES = {
    "qwen3_moe": {},
    "mixtral": {"lora_targets": ["experts.down_proj"], "lora_variant": "rslora"},
    "gpt_oss": {"tuning": "lora_bias", "lora_rank": 3, "lora_dropout": 0.1},
    "qwen3_moe/merged": {"merge": True},
}
# Each must train as "qwen3_moe" does, or as "qwen3_moe/nf4".
SHARDED = {"qwen3_moe/nf4/fsdp": NF4 | {"strategy": "fsdp"}, "qwen3_moe/nf4/zero3": NF4 | {"strategy": "zero3"}}
ALONE = {"qwen3_moe/nf4/padded": NF4 | {"packing": False, "activation_checkpointing": "offload"}}
if EVERYTHING:
    FAMILIES |= {"qwen2_moe/attention": {"lora_targets": ["q_proj", "shared_expert.down_proj"]}}
    SHARDED |= {f"qwen3_moe/{name}": {"strategy": name} for name in ("ddp", "fsdp", "zero1", "zero2", "zero3")}
    SHARDED |= {f"qwen3_moe/nf4/{name}": NF4 | {"strategy": name} for name in ("ddp", "zero1", "zero2")}
    SHARDED |= {"qwen3_moe/nf4/kept": {"quantize": "nf4", "strategy": "zero3"}}
    ALONE |= {"qwen3_moe/nf4/compiled": NF4 | {"compile": True}}


@pytest.fixture(scope="module")
def specs(rows_file, tmp_path_factory):
    folder, cases = tmp_path_factory.mktemp("experts"), FAMILIES | SHARDED | ALONE
    cases["qwen3_moe/nf4"] = NF4 | {"generate": True, "checkpoint_every": 1}
    models = {family: save_family(folder / family, family) for family in {case.split("/")[0] for case in cases}}
    shared = Spec(
        train=rows_file(4), validation=rows_file(4), text="text", target="answer", prompt="{text}\n", batch_size=4,
        max_steps=2, learning_rate=0.01, warmup=0, generate=False, precision="fp32", compile=False, tokenizer="bytes",
        tuning="lora", strategy="ddp", adam_epsilon=1e-4, max_target_length=4, keep_checkpoints=2,
        test=rows_file(4),
    )  # fmt: skip
    specs = {case: shared.replace(model=models[case.split("/")[0]], **changes) for case, changes in cases.items()}
    return specs | {case: specs[case].replace(devices=two_ranks()) for case in SHARDED}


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


@pytest.mark.parametrize("case", SHARDED | ALONE)
def test_every_set_up_trains_alike(results, case):
    assert_same_run(results[case], results["qwen3_moe/nf4" if "/nf4" in case else "qwen3_moe"], 1e-4)
    assert not [note for note in results[case].events("note") if "Compiling failed" in str(note)]


def test_nf4_rounds_the_experts_of_a_trained_and_of_a_predicting_model(results, rows_file, tmp_path):
    result = results["qwen3_moe/nf4"]
    model = load_as_the_card_says(result.model)[0].cpu()
    for name, weight in model.named_parameters():
        if re.search(r"_proj(\.base_layer\.weight)?$", name):
            # With AVX-512, bitsandbytes misreads rows as narrow as these. Our experts avoid that by being flat, and
            # its own linear layers do not, which the plan warns of.
            values = weight.data.view(1, -1) if weight.ndim == 3 else weight.data
            weight.data = dequantize_4bit(*quantize_4bit(values, quant_type="nf4")).view_as(weight)
    assert plain_loss(model, make_rows(4)) == pytest.approx(result.events("eval")[-1]["loss"], abs=1e-5)
    # A tiny model writes the same text whether or not its experts are rounded, so the logits are compared.
    served, tokens = Served(subject_of(result.folder)), torch.arange(3, 40)[None]
    torch.testing.assert_close(served.model(tokens.to(served.device)).logits.cpu(), model(tokens).logits)
    scored = [row["prediction"] for row in read_csv(result.folder / "predictions" / "test.csv")]
    assert scoring.predict(served, rows_file(4), Spec())["prediction"] == scored


def test_nf4_resumes_but_not_from_experts_that_were_not_quantized(results, tmp_path):
    unbroken, first = results["qwen3_moe/nf4"], "checkpoints/step-1"
    for name in ("same", "older"):
        shutil.copytree(unbroken.folder / first, tmp_path / name / first)
    state = json.loads((file := tmp_path / "older" / first / "state.json").read_text())
    del state["settings"]["experts"], state["checksum"], state["checksums"]
    file.write_text(json.dumps(state))
    commands = [[unbroken.folder / "train.py", "--out", tmp_path / name, "--resume"] for name in ("same", "older")]
    same, older = Launch(tmp_path, commands, ranks=1).exits()
    assert not same and "experts that were not quantized" in older
    assert [start["step"] for start in Result(tmp_path / "same").events("start")] == [1]
    torch.testing.assert_close(Result(tmp_path / "same").weights, unbroken.weights, atol=1e-4, rtol=0)


def test_the_plan_warns_of_narrow_nf4_rows_on_a_cpu(specs):
    for machine, is_warned in ((Hardware((), cores=2, memory=2**34), True), (None, False)):
        spec = specs["qwen3_moe/nf4"].replace(gpu=None if machine else "H100")
        assert any("AVX-512" in problem.message for problem in plan_on(machine, spec).problems) == is_warned


def test_the_plan_says_what_is_left_out(specs, tmp_path):
    def said(**changes):
        problems = plan(specs["qwen3_moe"].replace(**changes)).problems
        return " ".join(problem.message for problem in problems if "xperts" in problem.message)

    assert not said() + said(quantize="nf4")
    assert "no DoRA for them" in said(lora_variant="dora")
    assert "int8 takes only linear layers" in said(quantize="int8")
    assert "add experts.gate_up_proj and experts.down_proj to lora_targets" in said(lora_targets=["q_proj"])
    assert "IA3 has none for them" in said(model=specs["mixtral"].model, tuning="ia3")
    assert "this architecture's own" in said(model=save_family(tmp_path, "llama4_text"))


def test_qlora_on_the_experts_of_a_30_b_model_is_planned_within_24_gib():
    spec = Spec(
        model="Qwen/Qwen3-30B-A3B", task="causal_lm", tuning="lora", quantize="nf4", lora_rank=8, max_length=2048,
        gpu="H100", devices=1, batch_size=1, offload="none", activation_checkpointing=True, compile=False,
    )  # fmt: skip
    planned = plan(spec)
    assert not [problem for problem in planned.problems if "traced" in problem.message]
    assert 20 < planned.fit.device.peak / 2**30 < 24
