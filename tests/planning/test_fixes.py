"""The changes that the planner offers really fit, in RAM too; and when it offers or refuses adamw_8bit."""

import pytest

from workbench import Spec, plan
from workbench.hardware import Gpu, Hardware
from workbench.planning.planner import plan_on

GIB = 2**30
XL = Spec(model="gpt2-xl", tokenizer="bytes", max_length=1024, batch_size=32, compile=False)
SMALL_HOST = Hardware((Gpu("NVIDIA GeForce RTX 3060", 12 * GIB, (8, 6)),), 8, 5 * GIB)


@pytest.mark.parametrize(
    ("local", "changes"), [(SMALL_HOST, {}), (None, {"gpu": "H100", "host_memory": 2}), (None, {"gpu": "3GB"})]
)
def test_every_offer_fits_the_ram_that_there_is_or_names_and_sets_its_own(local, changes):
    spec = XL.replace(**changes)
    found = plan_on(local, spec)
    (error,) = (problem for problem in found.errors if problem.options)
    for name, fix in error.options.items():
        fixed = plan_on(local, spec.replace(**fix))
        assert fixed.fits and fixed.fit.host_capacity, name
        if fixed.fit.host_capacity > (found.hardware.memory or 0):
            assert name.endswith(f", with {fix['host_memory']} GiB of RAM")


def test_adamw_8bit_is_offered_and_never_taken():
    spec = XL.replace(gpu="RTX 4090")
    found = plan(spec)
    assert (found.spec.optimizer, found.spec.offload != "none") == ("adamw", True)
    (note,) = (problem for problem in found.problems if "adamw_8bit" in problem.message)
    fixed = plan(spec.replace(**note.fix))
    assert (note.severity, fixed.fits, fixed.spec.strategy, fixed.spec.offload) == ("note", True, "ddp", "none")
    assert "torch.optim.AdamW(" not in fixed.script and "masters" not in fixed.script
    (error,) = plan(spec.replace(host_memory=16)).errors
    assert {"optimizer": "adamw_8bit"} in error.options.values()


def test_auto_takes_no_zero_for_adamw_8bit():
    found = plan(XL.replace(gpu="8GB", optimizer="adamw_8bit"))
    assert (found.spec.strategy, found.spec.offload) == ("fsdp", "all")
    assert {option.fit.setup.strategy for option in found.options} == {"ddp", "fsdp"}


@pytest.mark.parametrize(
    "changes",
    [{"strategy": "zero2"}, {"offload": "nvme"}, {"deepspeed": {"zero_optimization": {"overlap_comm": True}}},
     {"precision": "fp16"}, {"precision": "fp32"}, {"gpu": "V100-32GB"}],
)  # fmt: skip
def test_adamw_8bit_is_refused_where_it_cannot_work_and_the_fix_fixes(changes):
    spec = XL.replace(**{"gpu": "H100", "optimizer": "adamw_8bit"} | changes)
    (error,) = plan(spec).errors
    assert error.message.startswith("adamw_8bit")
    assert not plan(spec.replace(**error.fix)).errors
