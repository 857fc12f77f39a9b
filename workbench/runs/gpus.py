"""The GPUs that a run may be given, by names that mean the same to every process on the machine."""

import contextlib
import os
from collections.abc import Iterator
from dataclasses import dataclass

import pynvml


@dataclass(frozen=True)
class Card:
    uuid: str
    entry: str  # What CUDA_VISIBLE_DEVICES calls it.
    model: str


def visible() -> list[Card]:
    from ..hardware import detect  # The supervisor, which only ranks the free cards, stays small without it.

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

    return [Card(uuid_of(entry), entry, gpu.name) for entry, gpu in zip(entries, gpus, strict=False)]


def emptiest_first(uuids: list[str]) -> list[str]:
    """Programs other than the workbench take no ticket, but their memory shows."""
    gibibytes_used = {}
    with _nvml():
        for uuid in uuids:
            gibibytes_used[uuid] = pynvml.nvmlDeviceGetMemoryInfo(pynvml.nvmlDeviceGetHandleByUUID(uuid)).used >> 30
    return sorted(uuids, key=lambda uuid: gibibytes_used.get(uuid, 0))


@contextlib.contextmanager
def _nvml() -> Iterator[None]:
    """Where there is no driver, the block's first call fails, and ends it."""
    with contextlib.suppress(pynvml.NVMLError):
        pynvml.nvmlInit()
    with contextlib.suppress(pynvml.NVMLError):
        yield
    with contextlib.suppress(pynvml.NVMLError):
        pynvml.nvmlShutdown()
