"""The peak of one node's memory, and the disk that a run fills."""

from dataclasses import dataclass

from .device import DeviceMemory
from .profile import Weights
from .setup import Setup
from .strategies import ADAM, zero_bucket

MIB = 2**20
# A rank with its libraries loaded, before it holds any weight.
CPU_RANK, GPU_RANK, COMPILER = 550 * MIB, 2500 * MIB, 500 * MIB
NVME_BUFFERS = 16


@dataclass(frozen=True)
class HostMemory:
    processes: int
    offloaded: int  # On a CPU, all that training holds.
    copies: int  # Whole copies of the weights, while they are loaded or saved.

    @property
    def peak(self) -> int:
        return self.processes + self.offloaded + self.copies


@dataclass(frozen=True)
class Disk:
    checkpoints: int  # With the weights kept for keep_best.
    model: int
    nvme: int  # On each node.


def host_memory(weights: Weights, setup: Setup, on_cpu: DeviceMemory | None, saves_whole: bool) -> HostMemory:
    ranks = setup.world // setup.nodes
    processes = ranks * ((CPU_RANK if on_cpu else GPU_RANK) + COMPILER * setup.compile)
    held = _offloaded(weights, setup) / setup.nodes + (ranks * on_cpu.peak if on_cpu else 0)
    readers = ranks if setup.strategy == "ddp" or setup.quantize != "none" else 1
    loading = readers * weights.whole.parameters * (4 if setup.quantize == "none" else 2)
    saving = 4 * (weights.whole.parameters if saves_whole else weights.whole.trained)
    return HostMemory(processes, round(held), round(max(loading - held, saving)))


def _offloaded(weights: Weights, setup: Setup) -> float:
    """Over all nodes."""
    trained, size, model = weights.whole.trained, setup.itemsize, setup.stored(weights.whole)
    if setup.offload == "none":
        return 0
    if setup.strategy == "fsdp":
        return model + (4 - size + 4 + ADAM) * trained
    if setup.strategy != "zero3":
        return (4 + 4 + ADAM + size + size * (setup.passes > 1)) * trained
    if setup.offload == "nvme":
        group = zero_bucket(weights, setup, "sub_group_size")
        return 4 * trained + setup.world * (NVME_BUFFERS * size * weights.largest.parameters + 16 * group)
    return (4 + 4 + 4 + ADAM) * trained + model * setup.offloads_weights


def disk(weights: Weights, setup: Setup, checkpoints: int, best: int, saves_whole: bool) -> Disk:
    whole = weights.whole
    swapped = ((4 + 4 + ADAM) * whole.trained + setup.stored(whole)) / setup.nodes
    return Disk(
        checkpoints=((4 + ADAM) * checkpoints + 4 * best) * whole.trained,
        model=4 * (whole.parameters if saves_whole else whole.trained),
        nvme=round(swapped) if setup.offload == "nvme" else 0,
    )
