"""What `auto` picks, what is offered when nothing fits, and plans for hardware elsewhere."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
from typer.testing import CliRunner

from workbench import Spec, export, launch, plan
from workbench.cli.app import app
from workbench.errors import UserError
from workbench.gpus import GPU_MODELS, gpu_named, tflops_of
from workbench.hardware import Gpu, Hardware
from workbench.planning.planner import plan_on, sketch
from workbench.presets import STARTER

GIB = 2**30
XL = Spec(model="gpt2-xl", tokenizer="bytes", max_length=1024, batch_size=32)


@pytest.mark.slow
def test_auto_compiles_in_16_bits_and_shards_or_offloads_only_when_it_must():
    tuned = plan(XL.replace(gpu="H100"))
    assert (tuned.spec.strategy, tuned.spec.precision, tuned.spec.micro_batch_size) == ("ddp", "bf16", 16)
    assert all(name in tuned.script for name in ("compile_blocks", "sliced_losses", "masters", "fused=True"))
    sharded, offloaded = (plan(XL.replace(gpu="RTX 4090", devices=count)) for count in (4, 1))
    assert (sharded.spec.strategy != "ddp", sharded.spec.offload) == (True, "none")
    assert offloaded.spec.offload in ("optimizer", "all")
    assert "DDP would need at least" in offloaded.reason
    assert all(found.fits and found.spec.batch_size == 32 for found in (tuned, sharded, offloaded))


def test_the_stated_limits_fit_and_one_more_does_not():
    spec = XL.replace(gpu="48GB", strategy="ddp", activation_checkpointing=False, batch_size=5040, must_fit=False)
    spec = spec.replace(compile=False)
    rows = plan(spec).options[0].largest_micro_batch
    assert [plan(spec.replace(micro_batch_size=size)).fits for size in (rows, rows + 1)] == [True, False]
    spec = spec.replace(model="meta-llama/Llama-3.2-1B", micro_batch_size=1)
    length = plan(spec).options[0].longest_input
    assert [plan(spec.replace(max_length=size)).fits for size in (length, length + 1)] == [True, False]


@pytest.mark.parametrize(
    ("changes", "offered"),
    [
        ({"gpu": "RTX-3090", "strategy": "ddp"}, ["Use "]),
        ({"gpu": "T4", "host_memory": 16}, ["LoRA", "Plan for 2 × T4"]),
    ],
)
def test_every_change_offered_for_a_job_that_does_not_fit_makes_it_fit(changes, offered):
    spec = XL.replace(compile=False, **changes)
    (error,) = plan(spec).errors
    assert all(any(word in name for name in error.options) for word in offered), error.options
    for fix in error.options.values():
        assert "batch_size" not in fix
        assert plan(spec.replace(**fix)).fits


def test_a_job_that_does_not_fit_is_not_launched_unless_told(tmp_path):
    spec = STARTER.replace(host_memory=0.1)
    with pytest.raises(UserError, match=r"does not fit.*of RAM.*must_fit = false"):
        launch(spec, out=tmp_path / "run")
    assert not (tmp_path / "run").exists()
    assert plan(spec.replace(must_fit=False)).checked_script()


def test_a_plan_for_a_cluster_is_exported_and_not_launched(tmp_path):
    spec = STARTER.replace(gpu="V100-32GB", nodes=2, devices=8, compile=False)
    script = export(spec, tmp_path / "train.py").read_text()
    assert 'precision: str = "fp16"' in script and "nodes: int = 2" in script
    with pytest.raises(UserError, match="not for this machine"):
        launch(spec)


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"precision": "bf16"}, "only emulates bf16"),
        ({"strategy": "zero3", "offload": "none"}, "nothing to shard"),
        ({"strategy": "ddp", "deepspeed": {"steps_per_print": 5}}, "have no effect"),
    ],
)
def test_a_known_trap_is_warned_of_with_its_fix(changes, words):
    spec = STARTER.replace(gpu="V100", compile=False, **changes)
    (warning,) = plan(spec).problems
    assert words in warning.message
    assert not plan(spec.replace(**warning.fix)).problems


@pytest.mark.parametrize(("length", "rows"), [(128, 8), (2048, 1)])
def test_a_micro_batch_on_a_cpu_is_sized_by_the_longer_of_source_and_target(length, rows):
    shape = {"num_layers": 1, "num_decoder_layers": 1, "d_model": 16, "d_ff": 16, "num_heads": 1}
    spec = Spec(model="t5", model_overrides=shape, init="random", tokenizer="bytes", task="seq2seq", batch_size=16)
    planned = plan_on(Hardware((), 2, 64 * GIB), spec.replace(max_length=length, max_target_length=128))
    assert planned.spec.micro_batch_size == rows


def test_two_processes_on_one_gpu_have_half_of_it_each():
    machine = Hardware((Gpu("NVIDIA H100", 80 * GIB, (9, 0)),), 16, 256 * GIB)
    assert plan_on(machine, STARTER.replace(devices=[0, 0], compile=False)).fit.capacity == 40 * GIB


@pytest.mark.parametrize(
    ("changes", "tolerance"),
    [({"strategy": "zero3", "devices": 4}, 0), ({"max_length": 512}, 0), ({"tuning": "lora"}, 0.3)],
)
def test_the_first_answer_to_a_change_is_near_the_full_plans(changes, tolerance):
    before = XL.replace(gpu="H100", compile=False, micro_batch_size=4, activation_checkpointing=False, strategy="ddp")
    after = before.replace(**changes)
    first = sketch(after, plan(before), before).device.peak
    assert first == pytest.approx(plan(after).memory["peak"], rel=tolerance)
    assert sketch(before.replace(model="gpt2"), plan(before), before) is None


def test_gpus_are_found_by_the_names_that_people_and_drivers_use():
    names = ["v100", "V100-32GB", "rtx 3090", "4090", "NVIDIA A100-SXM4-80GB", "H100 80GB", "a10"]
    known = ["V100-16GB", "V100-32GB", "RTX-3090", "RTX-4090", "A100-80GB", "H100", "A10"]
    assert [gpu_named(name).memory // 2**20 for name in names] == [GPU_MODELS[name].memory for name in known]
    assert [tflops_of(gpu_named(name)) for name in ("H100", "H100 PCIe 80GB", "rtx 3090")] == [989, 756, 71]
    custom = gpu_named("48GB 360TFLOPS")
    assert (custom.memory, tflops_of(custom)) == (48 * GIB, 360)


def test_job_b_is_answered_for_two_rtx_3090_with_no_network():
    Spec(model="google/mt5-xl", max_length=512, batch_size=16, devices=2, host_memory=128, compile=False).save("b.toml")
    command = [sys.executable, "-m", "workbench", "plan", "b.toml", "--gpu", "RTX-3090", "--json"]
    answer = json.loads(subprocess.check_output(command, env=os.environ | {"HF_HUB_OFFLINE": "1"}))
    assert (answer["parameters"], answer["fits"], answer["spec"]["precision"]) == (3_742_619_648, True, "bf16")
    assert {"weights", "gradients", "optimizer", "activations", "buffers", "peak"} <= answer["memory"].keys()
    assert {option["fits"] for option in answer["strategies"] if option["offload"] == "none"} == {False}
    assert max(option["longest_input"] for option in answer["strategies"]) > 2048
    assert "error" not in {problem["severity"] for problem in answer["problems"]}


def test_memory_is_planned_even_when_the_data_is_elsewhere():
    STARTER.replace(train="/data/on/the/cluster.jsonl", compile=False).save("job.toml")
    assert isinstance(CliRunner().invoke(app, ["plan", "job.toml"]).exception, UserError)
    printed = CliRunner().invoke(app, ["plan", "job.toml", "--gpu", "T4"]).output
    assert "It fits" in printed and "Error:" in printed
    with pytest.raises(UserError, match=r"cluster\.jsonl"):
        export("job.toml", "train.py")
    assert not Path("train.py").exists()


def test_offloaded_zero2_pays_for_each_micro_batch_only_where_it_sums_on_the_host():
    """Else `auto` would checkpoint most blocks to save transfers that 16 bits do not make."""
    spec = XL.replace(gpu="H100", offload="optimizer", micro_batch_size=1, compile=False)

    def slowdown(precision):
        one, two = (plan(spec.replace(precision=precision, strategy=name)).fit.seconds for name in ("zero1", "zero2"))
        return two / one

    assert slowdown("bf16") == pytest.approx(1)
    assert slowdown("fp32") > 1.05


def test_the_plans_json_has_the_documented_keys_and_keeps_those_of_the_first_release():
    STARTER.replace(gpu="T4", compile=False, precision="bf16").save("job.toml")
    answer = json.loads(CliRunner().invoke(app, ["plan", "job.toml", "--json"]).stdout)
    memory = {"weights", "gradients", "optimizer", "activations", "buffers", "peak", "needed"}
    released = {
        "problems": {"severity", "message", "fix", "options"},
        "memory": memory,
        "host_memory": {"peak", "capacity"},
        "disk": {"checkpoints", "model", "nvme"},
        "strategies": {
            "strategy", "precision", "offload", "activation_checkpointing", "micro_batch_size", "fits", "memory",
            "host_memory", "estimated_tokens_per_second", "largest_micro_batch", "longest_input",
        },
    }  # fmt: skip
    plain = {
        "fits": bool, "reason": str, "spec": dict, "parameters": int, "trainable_parameters": int, "train_rows": int,
        "steps_per_epoch": int, "total_steps": int, "world_size": int, "capacity": int,
        "estimated_tokens_per_second": float,
    }  # fmt: skip
    assert {key: type(answer[key]) for key in plain} == plain
    assert answer["spec"].keys() == Spec.model_fields.keys()
    page = (Path(__file__).parents[2] / "docs" / "planning.md").read_text()
    documented = set(re.findall(r"`(\w+)`", page[page.index("## What is predicted") : page.index("## Hardware that")]))
    assert answer.keys() <= documented
    for key, inner in released.items():
        found = answer[key][0] if isinstance(answer[key], list) else answer[key]
        assert inner <= found.keys() <= documented, key
