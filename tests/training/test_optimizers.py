"""Another optimizer in AdamW's place clips, saves and resumes as a plain loop's does, or is refused before it trains.

WORKBENCH_TEST_ALL=1 tries every optimizer of torch under every strategy.
"""

import re
from functools import partial

import pytest
import torch
from support.faults import signalled
from support.jobs import EVERYTHING, Result, as_if_large, before_main, two_ranks, values, write_script
from support.launching import Launch
from support.reference import load_language_model, train_plainly
from support.tiny import make_rows

from workbench import Spec

OPTIONS = {"SGD": {"momentum": 0.9}, "AdamW": {"amsgrad": True, "fused": True}, "RMSprop": {"eps": 1e-4}}
ELEMENTWISE = ["SGD", "Adam", "AdamW", "Adagrad", "Adadelta", "Adamax", "NAdam", "RAdam", "RMSprop", "Rprop", "ASGD"]
LAYOUTS = ["ddp/none", "fsdp/none", "fsdp/all", "zero1/none", "zero2/optimizer", "zero3/none", "zero3/all"]
CASES = [
    "Adafactor/ddp/none/fp32", "Adafactor/ddp/none/bf16", "SGD/ddp/none/fp16", "AdamW/ddp/none/bf16",
    "NAdam/fsdp/none/fp32", "SGD/zero1/none/bf16", "Adagrad/zero2/optimizer/fp32", "SGD/zero3/none/fp32",
]  # fmt: skip
if EVERYTHING:
    CASES += [f"{name}/{layout}/fp32" for name in ELEMENTWISE for layout in LAYOUTS]
    CASES = [case for case in CASES if not case.startswith("Rprop/fsdp")]  # It is among the refusals.
CASES = sorted(set(CASES), key=lambda case: ("zero3" in case, case))  # A module that ZeRO-3 has touched stays changed.
# Every matrix counts as large, so that the compiled AdamW of large weights would take it. It is left uncompiled.
ALL_LARGE = "LARGE = 64\nif 'compile_failures' in globals():\n    compile_failures.append('')"
REFUSALS = {
    "Adafactor/fsdp": "Adafactor needs each weight whole",
    "Adafactor/zero2": "Export the script with the strategy ddp",
    "Rprop/fsdp": "Rprop uses an operation that FSDP's weights lack",
    "SparseAdam/ddp": "SparseAdam cannot take a plain step",
    "Muon/ddp": "only supports 2D",
}
ROWS, STOP = 8, 2


def with_optimizer(name):
    arguments = "".join(f", {key}={value}" for key, value in OPTIONS.get(name, {}).items())

    def edit(script):
        assert script.count("torch.optim.AdamW(") == 1
        call = f"torch.optim.{name}(groups, lr=cfg.learning_rate{arguments})"
        return before_main(ALL_LARGE)(as_if_large(re.sub(r"torch\.optim\.AdamW\(.*", call, script)))

    return edit


@pytest.fixture(scope="module")
def spec(tiny, rows_file):
    return Spec(
        model=tiny["llama"], train=rows_file(ROWS), validation_share=0, text="text", target="", dropout=0, batch_size=4,
        micro_batch_size=1, epochs=2, learning_rate=1e-2, schedule="constant", warmup=0, clip=0.5, weight_decay=0.1,
        precision="fp32", compile=False,
    )  # fmt: skip


@pytest.fixture(scope="module")
def runs(spec, tmp_path_factory):
    """Each case is stopped half-way and resumed. The refusals run meanwhile, in one process."""
    folder, commands, refused = tmp_path_factory.mktemp("optimizers"), [], {}
    for case in CASES:
        name, strategy, offload, precision = case.split("/")
        job = spec.replace(strategy=strategy, offload=offload, precision=precision, devices=two_ranks())
        job = job.replace(compile=strategy == "ddp" and precision == "bf16")
        script = write_script(job, folder / case, 2, with_optimizer(name))
        commands += [[one, "--out", script.parent, "--resume"] for one in (signalled(script, STOP), script)]
    for case in REFUSALS:
        name, strategy = case.split("/")
        script = write_script(spec.replace(strategy=strategy), folder / "refused" / case, 1, with_optimizer(name))
        refused[case] = [script, "--out", script.parent]
    scripts = [write_script(spec, folder / name, 1, edit) for name, edit in (("a", with_optimizer("SGD")), ("b", None))]
    refused["stop"] = [signalled(scripts[0], STOP), "--out", folder / "swapped"]
    refused["swapped"] = [scripts[1], "--out", folder / "swapped", "--resume"]
    alone, together = Launch(folder, list(refused.values())), Launch(folder, commands, ranks=2)
    assert not any(together.exits())
    return folder, dict(zip(refused, alone.exits(), strict=True))


@pytest.mark.parametrize("case", CASES)
def test_a_resumed_run_gives_a_plain_loops_losses_norms_and_weights(spec, runs, case):
    result, name = Result(runs[0] / case), case.split("/")[0]
    optimizer = partial(getattr(torch.optim, name), **OPTIONS.get(name, {}))
    losses, norms, expected = train_plainly(spec, make_rows(ROWS), optimizer)
    assert min(norms) > spec.clip, "clipping must be at work"
    assert values(result, "start", "step") == [0, STOP]
    exact = case.endswith("fp32")
    assert values(result, "step", "loss") == pytest.approx(losses, rel=1e-4 if exact else 5e-3)
    assert values(result, "step", "grad_norm") == pytest.approx(norms, rel=1e-3 if exact else 0.1)
    start, saved = (load_language_model(folder)[0] for folder in (spec.model, result.folder / "model"))
    before, after, wanted = (torch.nn.utils.parameters_to_vector(m.parameters()) for m in (start, saved, expected))
    assert (after - wanted).norm() < (0.01 if exact else 0.2) * (wanted - before).norm()


@pytest.mark.parametrize("case", REFUSALS)
def test_one_that_cannot_work_is_refused_before_the_first_step(runs, case):
    folder, exits = runs
    assert REFUSALS[case] in exits[case]
    result = Result(folder / "refused" / case)
    assert (result.events("start"), values(result, "end", "status")) == ([], ["failed"])


def test_a_checkpoint_of_another_optimizer_is_refused(runs):
    assert "holds the state of SGD, and this script uses AdamW" in runs[1]["swapped"]
