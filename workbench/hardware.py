"""This machine's GPUs and memory, read through NVML and psutil so that CUDA never starts in the caller."""

import os
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import psutil
import pynvml


@dataclass(frozen=True)
class Gpu:
    name: str
    memory: int
    capability: tuple[int, int]

    @property
    def has_bf16(self) -> bool:
        return self.capability >= (8, 0)


@dataclass(frozen=True)
class Hardware:
    gpus: tuple[Gpu, ...]
    cores: int
    memory: int

    def __str__(self) -> str:
        names = [gpu.name.removeprefix("NVIDIA ") for gpu in self.gpus]
        cards = " + ".join(f"{names.count(name)} × {name}" for name in dict.fromkeys(names))
        return f"{cards or f'No GPU · {self.cores} cores'} · {self.memory / 2**30:.0f} GiB RAM"


def detect() -> Hardware:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return Hardware(_gpus(os.environ.get("CUDA_VISIBLE_DEVICES")), cores, _memory_limit())


@cache
def _gpus(visible: str | None) -> tuple[Gpu, ...]:
    """The GPUs that a run would see, in its order, given that it runs with CUDA_DEVICE_ORDER=PCI_BUS_ID."""
    try:
        pynvml.nvmlInit()
    except pynvml.NVMLError:
        return ()
    try:
        handles = [pynvml.nvmlDeviceGetHandleByIndex(index) for index in range(pynvml.nvmlDeviceGetCount())]
        if visible is not None:
            everything, handles = handles, []
            for name in map(str.strip, visible.split(",")):
                if name.isdigit() and int(name) < len(everything):
                    handles.append(everything[int(name)])
                elif name.startswith("GPU-"):
                    handles += [gpu for gpu in everything if pynvml.nvmlDeviceGetUUID(gpu).startswith(name)]
                elif name.startswith("MIG-"):
                    handles.append(pynvml.nvmlDeviceGetHandleByUUID(name))
                else:
                    break  # CUDA too ignores everything from the first bad entry on.
        return tuple(map(_describe, handles))
    except pynvml.NVMLError:
        return ()
    finally:
        pynvml.nvmlShutdown()


def _describe(handle: object) -> Gpu:
    try:
        capability = pynvml.nvmlDeviceGetCudaComputeCapability(handle)
    except pynvml.NVMLError:
        capability = (8, 0)  # A MIG slice does not say, and MIG began with Ampere.
    return Gpu(pynvml.nvmlDeviceGetName(handle), pynvml.nvmlDeviceGetMemoryInfo(handle).total, capability)


def _memory_limit() -> int:
    """A container's limit is what gets a run killed, and psutil reports only the host's memory."""
    limits = [psutil.virtual_memory().total]
    for file in map(Path, ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")):
        if file.is_file() and (text := file.read_text().strip()).isdigit():
            limits.append(int(text))
    return min(limits)
