"""The GPUs that a run may be given, identified by UUID, which is the same for every process on the machine."""

import contextlib
import os
from collections.abc import Iterator
from dataclasses import dataclass

import pynvml


@dataclass(frozen=True)
class VisibleGpu:
    uuid: str
    entry: str  # Its name in CUDA_VISIBLE_DEVICES.
    model: str


def visible() -> list[VisibleGpu]:
    # Imported here, so that the supervisor, which only sorts the free GPUs, stays small.
    from ...hardware import detect

    if not (gpus := detect().gpus):
        return []
    listed = os.environ.get("CUDA_VISIBLE_DEVICES")
    entries = [entry.strip() for entry in listed.split(",")] if listed else [str(index) for index in range(len(gpus))]
    uuids = {}
    with _nvml():
        for index in range(pynvml.nvmlDeviceGetCount()):
            uuids[str(index)] = pynvml.nvmlDeviceGetUUID(pynvml.nvmlDeviceGetHandleByIndex(index))

    def uuid_of(entry: str) -> str:
        return uuids.get(entry) or next((uuid for uuid in uuids.values() if uuid.startswith(entry)), entry)

    return [VisibleGpu(uuid_of(entry), entry, gpu.name) for entry, gpu in zip(entries, gpus, strict=False)]


def least_used_first(uuids: list[str]) -> list[str]:
    """Other programs do not join the queue, but the memory that they use shows which GPUs they are on."""
    gibibytes_used = {}
    with _nvml():
        for uuid in uuids:
            gibibytes_used[uuid] = pynvml.nvmlDeviceGetMemoryInfo(pynvml.nvmlDeviceGetHandleByUUID(uuid)).used >> 30
    return sorted(uuids, key=lambda uuid: gibibytes_used.get(uuid, 0))


@contextlib.contextmanager
def _nvml() -> Iterator[None]:
    """Without a driver, the block's first NVML call fails, and the rest of the block is skipped."""
    with contextlib.suppress(pynvml.NVMLError):
        pynvml.nvmlInit()
    with contextlib.suppress(pynvml.NVMLError):
        yield
    with contextlib.suppress(pynvml.NVMLError):
        pynvml.nvmlShutdown()
