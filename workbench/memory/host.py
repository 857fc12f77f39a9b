"""The peak of one node's memory, and the disk that a run fills."""

import math
from dataclasses import dataclass

from ..recipe.runtime.sizes import NVME_BUFFERS, PINNED_GROUP_SIZE, nvme_buffer_size
from .device import DeviceMemory
from .profile import Weights
from .setup import Setup
from .strategies import ADAM, zero_bucket

MIB = 2**20
# A rank with its libraries loaded, before it holds any weight.
CPU_RANK, GPU_RANK = 550 * MIB, 2000 * MIB
DEEPSPEED, COMPILER = 380 * MIB, 1000 * MIB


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


def host_memory(
    weights: Weights, setup: Setup, on_cpu: DeviceMemory | None, saves_whole: bool, casts_up: bool = False
) -> HostMemory:
    """`casts_up` says that the checkpoint is in 16 bits, and stays mapped until all of it has been copied to fp32."""
    ranks = setup.world // setup.nodes
    libraries = CPU_RANK if on_cpu else GPU_RANK + DEEPSPEED * setup.rules.uses_deepspeed
    processes = ranks * (libraries + COMPILER * setup.compile)
    held = ranks * (on_cpu.peak if on_cpu else _offloaded(weights, setup))
    readers = ranks if setup.rules.loads_on_every_rank(setup.quantize) else 1
    loading = readers * weights.whole.parameters * (4 + 2 * casts_up if setup.quantize == "none" else 2)
    saving = 4 * (weights.whole.parameters if saves_whole else weights.whole.trained)
    return HostMemory(processes, round(held), round(max(loading - held, saving)))


def _pinned(size: float) -> float:
    """torch rounds each pinned buffer up to a power of two."""
    return 2 ** math.ceil(math.log2(max(size, 1)))


def _offloaded(weights: Weights, setup: Setup) -> float:
    """What one rank offloads to the host."""
    whole, size = weights.whole, setup.itemsize
    trained, model = whole.trained / setup.world, setup.stored(whole) / setup.world
    if setup.offload == "none":
        return 0
    if setup.strategy == "fsdp":  # Each weight is pinned by itself, and so is its gradient.
        return (model + (4 - size + 4) * trained) * weights.pinning + ADAM * trained
    if setup.strategy != "zero3":
        summing = size == 4 and setup.accumulation_steps > 1
        # A full group lacks half a weight or so.
        full = PINNED_GROUP_SIZE - min(weights.largest_in_block / setup.world, PINNED_GROUP_SIZE) / 2
        pinned = trained // full * PINNED_GROUP_SIZE + _pinned(trained % full)
        return (4 * (2 + summing) + size) * pinned + ADAM * trained
    group = min(zero_bucket(weights, setup, "sub_group_size"), trained)
    if setup.offload == "nvme":
        # DeepSpeed locks these itself, so they are not rounded. A group has four in fp32 and one for its new weights,
        # and AdamW makes its first moments outside them.
        buffers = NVME_BUFFERS * size * nvme_buffer_size(weights.largest.parameters) + (4 * 4 + size + ADAM) * group
        return _pinned(4 * trained) + buffers
    groups = trained // group * _pinned(4 * group) + _pinned(4 * (trained % group))
    # Each weight is pinned by itself at first, and torch keeps those buffers once the trained ones are made one.
    parameters = model * weights.pinning + _pinned(size * trained) if setup.offloads_weights else 0
    return _pinned(4 * trained) + 2 * groups + ADAM * trained + parameters


def disk(weights: Weights, setup: Setup, checkpoints: int, best: int, saves_whole: bool) -> Disk:
    whole = weights.whole
    swapped = ((4 + 4 + ADAM) * whole.trained + setup.stored(whole)) / setup.nodes
    return Disk(
        checkpoints=((4 + ADAM) * checkpoints + 4 * best) * whole.trained,
        model=4 * (whole.parameters if saves_whole else whole.trained),
        nvme=round(swapped) if setup.offload == "nvme" else 0,
    )
