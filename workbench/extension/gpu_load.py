"""How busy and how full each GPU is, through NVML, which does not start CUDA."""

import contextlib
from collections.abc import Callable
from functools import cache
from typing import Any

import pynvml

from ..runs.gpus import visible


def gpu_loads() -> list[dict[str, Any]]:
    """A figure that a card does not give is None: a MIG slice has no load, and a card that has fallen off has none."""
    if not (cards := visible()):
        return []
    _hold_nvml_open()
    loads = []
    for card in cards:
        rates = _ask(pynvml.nvmlDeviceGetUtilizationRates, card.uuid)
        memory = _ask(pynvml.nvmlDeviceGetMemoryInfo, card.uuid)
        loads.append(
            {
                "name": card.model.removeprefix("NVIDIA "),
                "load": rates.gpu if rates else None,
                "memory": {"used": memory.used, "total": memory.total} if memory else None,
            }
        )
    return loads


@cache
def _hold_nvml_open() -> None:
    """Without persistence mode, each first opening of NVML wakes the cards, which takes a second or more."""
    with contextlib.suppress(pynvml.NVMLError):
        pynvml.nvmlInit()


def _ask(query: Callable[[Any], Any], uuid: str) -> Any:
    try:
        return query(pynvml.nvmlDeviceGetHandleByUUID(uuid))
    except pynvml.NVMLError:
        return None
