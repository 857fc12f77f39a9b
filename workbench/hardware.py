"""This machine's GPUs, memory and place for runs. NVML and psutil read them, so CUDA never starts in the caller."""

import math
import os
import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

import psutil
import pynvml

GIB = 2**30


def gib(size: float) -> str:
    if size < GIB / 10:
        return f"{math.ceil(size / 2**20)} MiB"
    return f"{size / GIB:,.{0 if size >= 100 * GIB else 1}f} GiB"


@dataclass(frozen=True)
class Gpu:
    name: str
    memory: int
    capability: tuple[int, int]

    @property
    def has_bf16(self) -> bool:
        return self.capability >= (8, 0)

    @property
    def has_fp8(self) -> bool:
        return self.capability >= (8, 9)


@dataclass(frozen=True)
class Hardware:
    gpus: tuple[Gpu, ...]
    cores: int
    memory: int | None  # None for a machine that is elsewhere, and whose memory the user has not given.
    here: bool = True

    def __str__(self) -> str:
        names = [gpu.name.removeprefix("NVIDIA ") for gpu in self.gpus]
        models = " + ".join(f"{names.count(name)} × {name}" for name in dict.fromkeys(names))
        memory = f" · {self.memory / 2**30:.0f} GiB RAM" if self.memory else ""
        return (models or f"No GPU · {self.cores} cores") + memory


@dataclass(frozen=True)
class Driver:
    version: str = ""
    cuda: tuple[int, int] | None = None  # The newest version that it supports.
    fault: str = ""


def detect() -> Hardware:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return Hardware(_gpus(os.environ.get("CUDA_VISIBLE_DEVICES")), cores, _memory_limit())


@cache
def _gpus(visible: str | None) -> tuple[Gpu, ...]:
    return tuple(_each_gpu(visible, _describe))


def free_gpu_memory() -> list[int]:
    return _each_gpu(os.environ.get("CUDA_VISIBLE_DEVICES"), lambda gpu: pynvml.nvmlDeviceGetMemoryInfo(gpu).free)


@cache
def driver() -> Driver:
    try:
        with _nvml():
            cuda = pynvml.nvmlSystemGetCudaDriverVersion()
            return Driver(pynvml.nvmlSystemGetDriverVersion(), (cuda // 1000, cuda % 1000 // 10))
    except pynvml.NVMLError as error:
        return Driver(fault=str(error))


def has_nvidia_gpu() -> bool:
    """Whether the PCI bus has one, which shows without a driver."""
    devices = [path.parent for path in Path("/sys/bus/pci/devices").glob("*/vendor") if "0x10de" in path.read_text()]
    return any((device / "class").read_text().startswith("0x03") for device in devices)


def runs_root() -> Path:
    return Path(os.environ.get("WORKBENCH_RUNS") or "runs").expanduser().absolute()


@contextmanager
def _nvml() -> Iterator[None]:
    pynvml.nvmlInit()
    try:
        yield
    finally:
        pynvml.nvmlShutdown()


def _each_gpu(visible: str | None, read: Callable[[Any], Any]) -> list[Any]:
    """The GPUs that a run would see, in its order, given that it runs with CUDA_DEVICE_ORDER=PCI_BUS_ID."""
    try:
        with _nvml():
            return list(map(read, _handles(visible)))
    except pynvml.NVMLError:
        return []


def _handles(visible: str | None) -> list[Any]:
    everything = [pynvml.nvmlDeviceGetHandleByIndex(index) for index in range(pynvml.nvmlDeviceGetCount())]
    if visible is None:
        return everything
    handles = []
    for name in map(str.strip, visible.split(",")):
        if name.isdigit() and int(name) < len(everything):
            handles.append(everything[int(name)])
        elif name.startswith("GPU-"):
            handles += [gpu for gpu in everything if pynvml.nvmlDeviceGetUUID(gpu).startswith(name)]
        elif name.startswith("MIG-"):
            handles.append(pynvml.nvmlDeviceGetHandleByUUID(name))
        else:
            break  # CUDA too ignores everything from the first bad entry on.
    return handles


def _describe(handle: object) -> Gpu:
    try:
        capability = pynvml.nvmlDeviceGetCudaComputeCapability(handle)
    except pynvml.NVMLError:
        capability = (8, 0)  # A MIG slice does not say, and MIG began with Ampere.
    return Gpu(pynvml.nvmlDeviceGetName(handle), pynvml.nvmlDeviceGetMemoryInfo(handle).total, capability)


def _memory_limit() -> int:
    """A container's or a Slurm job's limit is what gets a run killed, and psutil reports only the host's memory."""
    return min([psutil.virtual_memory().total, *cgroup_limits(Path("/proc/self/cgroup"), Path("/sys/fs/cgroup"))])


def cgroup_limits(membership: Path, root: Path) -> list[int]:
    """The memory limits of this process's own group and of each group above it, in both versions of cgroups."""
    limits = []
    for line in membership.read_text().splitlines() if membership.exists() else []:
        _, controllers, path = line.split(":", 2)
        base, name = (root / "memory", "memory.limit_in_bytes") if controllers else (root, "memory.max")
        if not controllers or "memory" in controllers.split(","):
            for group in (Path(path), *Path(path).parents):
                file = base / group.relative_to("/") / name
                if os.access(file, os.R_OK) and (text := file.read_text().strip()).isdigit():
                    limits.append(int(text))
    return limits


def free_disk(folder: str | os.PathLike[str]) -> int:
    """Where the folder is, or would be made."""
    path = Path(folder).absolute()
    return shutil.disk_usage(next(part for part in (path, *path.parents) if os.path.exists(part))).free  # noqa: PTH110
