"""Parameter-efficient tuning of multimodal, state-space and mixture-of-experts models."""

import re

import pytest
import torch
from peft import PeftModel
from safetensors.torch import load_file
from support.families import auto_class, plain_loss, save_family
from support.jobs import EVERYTHING, train_all
from support.tiny import make_rows

from workbench import Spec, plan

pytestmark = pytest.mark.slow

CASES = [
    "gemma3/lora_norm", "gemma3/norm_fit", "mistral3/merged", "mamba2/lora", "jamba/lora", "t5gemma/lora",
    *["gemma3/ia3_bias", "mistral3/lora", "qwen2_moe/lora", "phimoe/lora"] * EVERYTHING,
]  # fmt: skip
UNTOUCHED = r"vision|projector|router|(mixer|mamba)\.(out|x|dt)_proj"


@pytest.fixture(scope="module")
def specs(rows_file, tmp_path_factory):
    folder = tmp_path_factory.mktemp("families")
    models = {family: save_family(folder / family, family) for family in {case.split("/")[0] for case in CASES}}
    shared = Spec(
        train=rows_file(4), validation=rows_file(4), text="text", target="answer", prompt="{text}\n", batch_size=4,
        max_steps=2, learning_rate=0.01, warmup=0, generate=False, precision="fp32", compile=False, tokenizer="bytes",
    )  # fmt: skip

    def spec(family, tuning):
        method = {"tuning": "lora", "merge": True} if tuning == "merged" else {"tuning": tuning}
        return shared.replace(model=models[family], **method, **{"prompt": ""} if family == "t5gemma" else {})

    return {case: spec(*case.split("/")) for case in CASES}


@pytest.fixture(scope="module")
def results(specs, tmp_path_factory):
    return train_all(tmp_path_factory.mktemp("tuned"), specs)


@pytest.mark.parametrize("case", CASES)
def test_trains_only_the_text_sides_plain_layers_and_reloads(specs, results, case):
    result = results[case]
    loss, weights = result.events("eval")[-1]["loss"], result.weights
    auto, is_adapter = auto_class(case.split("/")[0]), (result.model / "adapter_config.json").exists()
    model = auto.from_pretrained(specs[case].model if is_adapter else result.model)
    model = PeftModel.from_pretrained(model, result.model) if is_adapter else model
    assert plain_loss(model, make_rows(4)) == pytest.approx(loss, abs=1e-4)
    if is_adapter:
        assert not [name for name in weights if re.search(UNTOUCHED, name)]
        assert all(weight.any() for name, weight in weights.items() if "lora_B" in name)  # Each got a gradient.
        has_experts = case.startswith(("jamba", "qwen2_moe", "phimoe"))
        assert bool(getattr(model.peft_config["default"], "target_parameters", None)) == has_experts
        assert plain_loss(model.merge_and_unload(), make_rows(4)) == pytest.approx(loss, abs=1e-4)
    else:
        before = load_file(f"{specs[case].model}/model.safetensors")
        moved = [name for name in before if not torch.equal(before[name], weights[name])]
        assert moved and not [name for name in moved if re.search(UNTOUCHED, name)]


def test_the_plan_says_what_cannot_train(specs):
    def said(case, **changes):
        return " ".join(problem.message for problem in plan(specs[case].replace(**changes)).problems)

    assert "only on these layers of blocks: in_proj." in said("mamba2/lora", lora_targets=["out_proj"])
    assert "peft lists no layers for IA3" in said("mamba2/lora", tuning="ia3")
    assert "finds nothing to train" in said("gemma3/norm_fit", tuning="bit_fit")
