"""Runs an exported script in a worker, and measures it from its events."""

import importlib
import os
import sys
import time
from functools import partialmethod
from pathlib import Path
from typing import Any

import datasets  # noqa: F401 - imported while the device is another's
import lightning.fabric  # noqa: F401
import pynvml
import torch
import transformers.modeling_utils  # noqa: F401
from kernel_profile import end_profile, start_profile
from serving import tell
from torch._dynamo.utils import counters, guard_failures
from trials import Probe


class Meter:
    def __init__(self, probe: Probe) -> None:
        self.probe, self.resumed = probe, time.monotonic()
        self.profile: torch.profiler.profile | None = None
        self.peaks, self._reset = {"allocated": 0, "reserved": 0}, torch.cuda.reset_peak_memory_stats
        self.leads, self.steps = os.environ.get("RANK", "0") == "0", 0
        vars(torch.cuda)["reset_peak_memory_stats"] = self.note_and_reset  # The script resets them after every step.

    def note_and_reset(self, device: torch.device | None = None) -> None:
        self.peaks["allocated"] = max(self.peaks["allocated"], torch.cuda.max_memory_allocated())
        self.peaks["reserved"] = max(self.peaks["reserved"], torch.cuda.max_memory_reserved())
        self._reset(device)

    def on_event(self, event: str, values: dict[str, Any]) -> None:
        if self.probe.memory_cap and torch.cuda.is_available() and not self.steps:
            torch.cuda.set_per_process_memory_fraction(min(self.probe.memory_cap / torch.cuda.mem_get_info()[1], 1.0))
        if self.leads and event == "step":
            self.on_step(values)
        elif self.leads and event in ("phase", "note", "start"):
            tell("event", {"event": event, **values})

    def on_step(self, values: dict[str, Any]) -> None:
        """`wall` is all the time since the step before, but for what measuring took."""
        probe, wall, self.steps = self.probe, time.monotonic() - self.resumed, values["step"]
        figures = {"event": "step", "time": time.time(), "wall": wall, "graphs": counters["stats"]["unique_graphs"]}
        if self.profile:
            figures["profile"], self.profile = end_profile(self.profile), None
        figures["guards"] = [str(failure)[:300] for failures in guard_failures.values() for failure in failures]
        tell("event", values | figures)
        if probe.timed and self.steps == probe.warm_up:
            tell("alone")
        if probe.timed and self.steps == probe.last_step:
            tell("shared")
        if probe.profile and self.steps == probe.steps:
            self.profile = start_profile()
        self.resumed = time.monotonic()

    def memory(self) -> dict[str, int]:
        if not torch.cuda.is_available():
            return self.peaks | {"held": 0, "pinned": 0}
        self.note_and_reset()
        pynvml.nvmlInit()
        gpu = pynvml.nvmlDeviceGetHandleByIndex(0)
        mine = [one for one in pynvml.nvmlDeviceGetComputeRunningProcesses(gpu) if one.pid == os.getpid()]
        context = mine[0].usedGpuMemory - torch.cuda.memory_reserved() if mine else 0
        driver = pynvml.nvmlDeviceGetMemoryInfo(gpu).total - torch.cuda.mem_get_info()[1]
        pinned = torch.cuda.host_memory_stats().get("allocated_bytes.peak", 0)
        return self.peaks | {"held": self.peaks["reserved"] + context + driver, "pinned": pinned}


def timed_reference(reference: Any, score: Any, name: str, examples: Any, rows: list[int], scorer: Any) -> None:
    """A first pass compiles, as the first steps do. It is not kept."""
    scorer(examples.select(rows))
    tell("alone")
    began = time.monotonic()
    score(reference, name, examples, rows, scorer)
    seconds = time.monotonic() - began
    tell("shared")
    tokens = sum(len(ids) for pair in examples.select(rows)["input_ids"] for ids in pair)
    tell("event", {"event": "reference", "seconds_per_token": seconds / tokens})


def train(script: Path, probe: Probe) -> dict[str, Any]:
    """The script is as it was exported, but for its save and for where random weights are drawn."""
    sys.path.insert(0, str(script.parent))  # torch.compile looks a function's module up by its name.
    code, meter = vars(importlib.import_module(script.stem)), Meter(probe)
    load_model, emit = code["Runtime"].load_model, code["EventLog"].emit

    def load_on_device(run: Any, *arguments: Any, **options: Any) -> Any:
        with run.fabric.device:
            return load_model(run, *arguments, **options)

    def emit_and_measure(events: Any, event: str, /, **values: Any) -> None:
        emit(events, event, **values)
        meter.on_event(event, values)

    code["EventLog"].emit = emit_and_measure
    if probe.draws_on_device:
        code["Runtime"].load_model = load_on_device
    if "Reference" in code and probe.timed:
        code["Reference"].score = partialmethod(timed_reference, code["Reference"].score)
    if probe.before_ampere:
        code["has_flash_attention"] = lambda *_: False
        torch.backends.cuda.enable_flash_sdp(False)
        torch.backends.cuda.enable_cudnn_sdp(False)
    if not probe.saves:
        code["save_model"] = lambda *_, **__: None
    sys.argv = [str(script), "--out", str(script.parent / "run")]
    code["main"](code["train"])
    return meter.memory()
