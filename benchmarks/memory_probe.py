"""Runs a training script, and writes each rank's peaks over the whole run to peaks-RANK.json beside it.

torchrun --nproc-per-node N benchmarks/memory_probe.py DIR/train.py
"""

import json
import os
import resource
import runpy
import sys
from pathlib import Path

import pynvml
import torch


def main(script: Path) -> None:
    peaks, reset = {"allocated": 0, "reserved": 0}, torch.cuda.reset_peak_memory_stats

    def note_and_reset(device: torch.device | None = None) -> None:
        peaks["allocated"] = max(peaks["allocated"], torch.cuda.max_memory_allocated())
        peaks["reserved"] = max(peaks["reserved"], torch.cuda.max_memory_reserved())
        reset(device)

    vars(torch.cuda)["reset_peak_memory_stats"] = note_and_reset  # The script resets them after every step.
    sys.argv = [str(script), "--out", str(script.parent)]
    runpy.run_path(str(script), run_name="__main__")
    note_and_reset()
    events = map(json.loads, script.with_name("events.jsonl").read_text().splitlines())
    # Only the script counts what a CUDA graph holds.
    peaks["allocated"] = max(peaks["allocated"], *(max(event.get("memory", [0])) for event in events))
    pynvml.nvmlInit()
    gpu = pynvml.nvmlDeviceGetHandleByIndex(0)
    for process in pynvml.nvmlDeviceGetComputeRunningProcesses(gpu):
        if process.pid == os.getpid():
            peaks["context"] = process.usedGpuMemory - torch.cuda.memory_reserved()
    peaks["driver"] = pynvml.nvmlDeviceGetMemoryInfo(gpu).total - torch.cuda.mem_get_info()[1]
    peaks["host"] = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
    script.with_name(f"peaks-{os.environ['RANK']}.json").write_text(json.dumps(peaks))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
