"""Faults and measurements that need a real GPU."""

from pathlib import Path

import pytest

from workbench import Run, launch
from workbench.extension.overview import Overview
from workbench.hardware import detect
from workbench.runs.fixing import apply_fix
from workbench.runs.launch import gpus

pytestmark = pytest.mark.skipif(not detect().gpus, reason="There is no GPU.")

# Each row takes 30% of the GPU's memory, so a micro-batch of four does not fit and one of two does.
GREEDY = """
import argparse, torch

class Config:
    devices: int = 1
    batch_size: int = 8
    micro_batch_size: int = 4

parser = argparse.ArgumentParser()
parser.add_argument("--out")
parser.add_argument("--resume", action="store_true")
parser.add_argument("--micro-batch-size", type=int, default=Config.micro_batch_size)
rows = parser.parse_args().micro_batch_size
torch.empty(rows, int(0.3 * torch.cuda.mem_get_info()[0]), dtype=torch.uint8, device="cuda")
print("fitted", rows, "rows on", torch.cuda.device_count(), "GPU")
"""
BUSY = """
import torch

ballast, matrix = torch.empty(2**31, dtype=torch.uint8, device="cuda"), torch.randn(4096, 4096, device="cuda")
while True:
    (matrix @ matrix).sum().item()
"""


def test_running_out_of_gpu_memory_is_diagnosed_and_its_fix_works():
    Path("greedy.py").write_text(GREEDY)
    run = launch("greedy.py")
    others = [launch("greedy.py") for _ in detect().gpus]
    assert others[-1].status == "queued"
    for other in reversed(others):
        other.stop(force=True)

    assert run.wait(300).status == "failed"
    assert "The GPU ran out of memory" in repr(run)
    assert "CUDA out of memory. Tried to allocate" in repr(run)
    assert Run(apply_fix(run.folder)).wait(300).status == "finished", repr(run)
    assert "fitted 2 rows on 1 GPU" in (run.folder / "output.log").read_text()


def test_a_gpu_has_the_same_uuid_however_it_is_made_visible(monkeypatch):
    gpu = gpus.visible()[0]
    assert gpu.uuid.startswith(("GPU-", "MIG-"))
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", gpu.uuid)
    assert [found.uuid for found in gpus.visible()] == gpus.least_used_first([gpu.uuid]) == [gpu.uuid]


def test_the_sidebars_meters_follow_a_run(until):
    overview = Overview(Path.cwd())

    def busiest():
        return max(overview.read([Path.cwd()])["gpus"], key=lambda gpu: (gpu["load"], gpu["memory"]["used"]))

    until(lambda: busiest()["load"] < 10)
    idle = busiest()
    Path("busy.py").write_text(BUSY)
    run = launch("busy.py")
    until(lambda: busiest()["load"] > 80)
    busy = busiest()
    print(idle, busy)
    assert 2**31 < busy["memory"]["used"] - idle["memory"]["used"] < 2**32 < busy["memory"]["total"]
    run.stop(force=True)
    until(lambda: busiest()["load"] < 10 and busiest()["memory"]["used"] < idle["memory"]["used"] + 2**28)
