"""adamw_8bit follows AdamW, and trains, stops and resumes under DDP and FSDP."""

import pytest
import torch
from safetensors.torch import load_file
from support.faults import signalled
from support.jobs import Result, assert_same_run, two_ranks, values, write_script
from support.launching import Launch
from support.reference import load_language_model

from workbench import Spec
from workbench.recipe.runtime.strategies.adamw_8bit import AdamW8bit

GPU = torch.cuda.is_available()
STRATEGIES, STOP = ("ddp", "fsdp"), 3


def test_follows_torchs_adamw_with_updates_that_bf16_alone_would_round_away():
    torch.manual_seed(0)
    start = (1 + torch.rand(64, 96)).bfloat16()  # Its numbers are 0.008 apart, and a step moves one by 0.001 at most.
    trend = torch.randn(64, 96) * torch.logspace(-4, -1, 96)
    ours, theirs = start.clone().requires_grad_(), start.float().requires_grad_()
    settings = {"lr": 1e-3, "betas": (0.9, 0.999), "eps": 1e-8}
    optimizers = [kind([{"params": [weight], "weight_decay": 0.1}], **settings) for kind, weight in
                  ((AdamW8bit, ours), (torch.optim.AdamW, theirs))]  # fmt: skip
    for _ in range(300):
        ours.grad = (trend * (1 + torch.randn_like(trend))).bfloat16()
        theirs.grad = ours.grad.float()
        for optimizer in optimizers:
            optimizer.step()
    moved, expected = ours.detach().float() - start, theirs.detach() - start
    assert (moved * expected).sum() / expected.square().sum() == pytest.approx(1, abs=0.02)
    assert (moved - expected).norm() < 0.25 * expected.norm()


@pytest.fixture(scope="module")
def spec(tiny, rows_file):
    return Spec(
        model=tiny["llama"], train=rows_file(8), text="text", target="", validation_share=0, batch_size=4, max_steps=6,
        micro_batch_size=1, learning_rate=3e-3, optimizer="adamw_8bit", compile=False, devices=two_ranks(),
    )  # fmt: skip


@pytest.fixture(scope="module")
def runs(spec, tmp_path_factory):
    home = tmp_path_factory.mktemp("adamw-8bit")
    scripts = {name: write_script(spec.replace(strategy=name), home / name, 2) for name in STRATEGIES}
    adamw = write_script(spec.replace(optimizer="adamw", precision="fp32"), home / "adamw", 2)
    commands = {"adamw": [[adamw]], "moved": [[signalled(scripts["ddp"], STOP)], [scripts["fsdp"]]]}
    for name, script in scripts.items():
        commands |= {name: [[script]], f"{name}-resumed": [[signalled(script, STOP)], [script]]}
    launched = [[*one, "--out", home / "runs" / name, "--resume"] for name, some in commands.items() for one in some]
    assert not any(Launch(home, launched, ranks=2).exits())
    return {name: Result(home / "runs" / name) for name in commands}


@pytest.mark.slow
@pytest.mark.parametrize("name", [*STRATEGIES, "moved"])
def test_learns_as_adamw_does_and_saves_a_bf16_model(runs, name):
    losses = values(runs[name], "step", "loss")
    assert losses[-1] < 0.95 * losses[0]
    assert losses == pytest.approx(runs["adamw"].series("loss"), rel=0.003)
    assert load_language_model(runs[name].folder / "model")[0].dtype == torch.bfloat16


@pytest.mark.slow
@pytest.mark.parametrize("name", STRATEGIES)
def test_resumes_to_an_unbroken_run_from_4_bytes_a_parameter(runs, name):
    resumed = runs[f"{name}-resumed"]
    assert values(resumed, "start", "step") == [0, STOP]
    assert_same_run(resumed, runs[name], 5e-3 * GPU)
    parts = (resumed.folder / "checkpoints" / f"step-{STOP}").glob("part-*")
    held = sum(value.nbytes for part in parts for key, value in load_file(part).items() if "scale" not in key)
    assert held == 4 * resumed.events("start")[0]["trainable_parameters"]
