"""Offload to a disk, with a model large enough that DeepSpeed really swaps."""

from pathlib import Path

import pytest
from support.faults import signalled
from support.jobs import Result, assert_same_run, before_main, two_ranks, write_script
from support.launching import Launch
from torch.utils.cpp_extension import _get_build_directory

from workbench.presets import STARTER

RECORD_SWAP = """
def save_model(cfg, *arguments, original=save_model):
    sizes = [file.stat().st_size for file in Path(cfg.out).rglob("*.swp")]
    Path(cfg.out, "swapped.txt").write_text(str(sum(sizes)))
    original(cfg, *arguments)
"""


def test_swaps_to_disk_gives_the_same_result_and_survives_a_stop_and_a_killed_build(tmp_path):
    spec = STARTER.replace(
        model_overrides={"n_layer": 2, "n_embd": 64, "n_head": 4, "vocab_size": 20_000}, max_rows=300, max_length=32,
        batch_size=8, micro_batch_size=2, max_steps=4, eval_every=2, keep_best=2, average="uniform_soup",
        precision="fp32", compile=False, devices=two_ranks(),
    )  # fmt: skip
    Path(_get_build_directory("async_io", verbose=False), "lock").touch()  # What a stop during the build leaves.
    plain, disk = Result(tmp_path / "plain"), Result(tmp_path / "disk")
    script = write_script(spec.replace(strategy="zero3", offload="nvme"), disk.folder, 2, before_main(RECORD_SWAP))
    commands = [
        [write_script(spec.replace(strategy="ddp"), plain.folder, 2), "--out", plain.folder],
        [signalled(script, 3), "--out", disk.folder, "--checkpoint-every", "1"],
        [script, "--out", disk.folder, "--resume"],
    ]
    assert not any(Launch(tmp_path, commands, ranks=2).exits())
    assert [start["step"] for start in disk.events("start")] == [0, 3]
    assert_same_run(disk, plain, 1e-4)
    assert disk.events("kept")[-1]["loss"] == pytest.approx(plain.events("kept")[0]["loss"], abs=1e-4)
    assert int((disk.folder / "swapped.txt").read_text()) > 12 * 20_000 * 64
    assert not list(disk.folder.glob("swap-*"))
