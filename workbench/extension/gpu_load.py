"""Each GPU's utilization and memory use, read through NVML, which does not initialize CUDA."""

import contextlib
from collections.abc import Callable
from functools import cache
from typing import Any

import pynvml

from ..runs.launch.gpus import visible


def gpu_loads() -> list[dict[str, Any]]:
    """A value that NVML does not report is None, as for a MIG slice's utilization or a GPU that fell off the bus."""
    if not (gpus := visible()):
        return []
    _hold_nvml_open()
    loads = []
    for gpu in gpus:
        utilization = _ask(pynvml.nvmlDeviceGetUtilizationRates, gpu.uuid)
        memory = _ask(pynvml.nvmlDeviceGetMemoryInfo, gpu.uuid)
        loads.append(
            {
                "name": gpu.model.removeprefix("NVIDIA "),
                "load": utilization.gpu if utilization else None,
                "memory": {"used": memory.used, "total": memory.total} if memory else None,
            }
        )
    return loads


@cache
def _hold_nvml_open() -> None:
    """Without persistence mode, initializing NVML wakes the GPUs each time, which takes a second or more."""
    with contextlib.suppress(pynvml.NVMLError):
        pynvml.nvmlInit()


def _ask(query: Callable[[Any], Any], uuid: str) -> Any:
    try:
        return query(pynvml.nvmlDeviceGetHandleByUUID(uuid))
    except pynvml.NVMLError:
        return None
