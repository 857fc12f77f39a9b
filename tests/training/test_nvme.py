"""Offload to a disk, with a model large enough that DeepSpeed really swaps."""

from pathlib import Path

import pytest
import torch
from support.jobs import before_main, train_all, two_ranks
from torch.utils.cpp_extension import _get_build_directory

from workbench.presets import STARTER

RECORD_SWAP = """
def save_model(cfg, *arguments, original=save_model):
    sizes = [file.stat().st_size for file in Path(cfg.out).rglob("*.swp")]
    Path(cfg.out, "swapped.txt").write_text(str(sum(sizes)))
    original(cfg, *arguments)
"""


def test_swaps_to_disk_gives_the_same_result_and_survives_a_killed_build(tmp_path):
    spec = STARTER.replace(
        model_overrides={"n_layer": 2, "n_embd": 64, "n_head": 4, "vocab_size": 20_000}, max_rows=300, max_length=32,
        batch_size=8, micro_batch_size=2, max_steps=4, eval_every=2, keep_best=2, average="uniform_soup",
        precision="fp32", compile=False, devices=two_ranks(),
    )  # fmt: skip
    Path(_get_build_directory("async_io", verbose=False), "lock").touch()  # What a stop during the build leaves.
    specs = {"plain": spec.replace(strategy="ddp"), "disk": spec.replace(strategy="zero3", offload="nvme")}
    plain, disk = train_all(tmp_path, specs, ranks=2, edit=before_main(RECORD_SWAP)).values()
    for key in ("loss", "grad_norm"):
        assert disk.series(key) == pytest.approx(plain.series(key), abs=1e-4)
    assert disk.events("kept")[0]["loss"] == pytest.approx(plain.events("kept")[0]["loss"], abs=1e-4)
    torch.testing.assert_close(disk.weights, plain.weights, atol=1e-4, rtol=0)
    assert int((disk.folder / "swapped.txt").read_text()) > 12 * 20_000 * 64
    assert not list(disk.folder.glob("swap-*"))
