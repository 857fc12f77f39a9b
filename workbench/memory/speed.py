"""A rough speed: good for ranking set-ups, and no more."""

from dataclasses import replace

from ..gpus import GpuModel, model_of, tflops_of
from ..hardware import Gpu
from ..recipe.runtime.sizes import MLP_SLICES
from .profile import Profile, Shape
from .setup import QUANTIZED, Setup

# The share of a GPU's peak that large micro-batches reach, compiled and not.
EFFICIENCY = {True: 0.5, False: 0.27}
FP32_EFFICIENCY = 0.7
FP8_GAIN = {True: 1.15, False: 0.6}
HALF_SPEED_TOKENS = 600  # A micro-batch this small reaches half of a GPU's speed.
WIDE = 3072  # In a wider model, fewer tokens fill the GPU.
# Seconds that the host takes to issue one block's kernels, forward and backward.
BLOCK_SECONDS = {True: 0.0008, False: 0.002}
ZERO3_BLOCK_SECONDS = 0.012
EXPERTS_SECONDS = 0.013  # More for a block with experts, whose grouped products are not compiled.
LOOPED_MATRIX_SECONDS = 1e-4  # And more for each expert's matrix, where torch has no grouped kernel.
EXPERTS_BANDWIDTH = 0.7  # The share of a GPU's bandwidth at which their weights are read and dequantized.
# Bytes per second.
NETWORK, NVME, HOST_MEMORY = 12e9, 2e9, 40e9


def step_seconds(profile: Profile, setup: Setup, gpu: Gpu, typical: Shape) -> float:
    """`typical` is a usual micro-batch's shape, where the set-up has the longest."""
    shape = setup.packed or replace(typical, rows=setup.shape.rows * setup.sequences_per_row)
    model = model_of(gpu)
    compiled, tokens = setup.blocks_compiled, shape.rows * shape.length
    flops_per_second = (
        model.fp32_tflops * FP32_EFFICIENCY if setup.precision == "fp32" else tflops_of(gpu) * EFFICIENCY[compiled]
    )
    flops_per_second *= 1e12 * tokens / (tokens + HALF_SPEED_TOKENS * min(WIDE / profile.width, 1))
    flops_per_second *= {"int8": 0.5, "nf4": 0.95 if compiled else 0.8}.get(setup.quantize, 1)
    flops_per_second *= FP8_GAIN[compiled] if setup.precision == "fp8" else 1
    issuing = profile.layers * (ZERO3_BLOCK_SECONDS if setup.rules.gathers_inside_blocks else BLOCK_SECONDS[compiled])
    running = shape.size(profile.flops) / flops_per_second
    if profile.weights.expert_matrices:
        grouped = setup.precision in ("bf16", "fp8") and gpu.capability[0] in (9, 10)
        issuing += profile.layers * EXPERTS_SECONDS
        issuing += profile.weights.expert_matrices * LOOPED_MATRIX_SECONDS * (not grouped)
        running += _expert_bytes(profile, setup) / (model.bandwidth * 1e9 * EXPERTS_BANDWIDTH)
    computing = max(running, issuing * (not setup.cuda_graphs)) * (
        1 + 0.3 * setup.checkpointed_share + 0.3 * setup.offloads_activations
    )
    each_batch, once = _transfers(profile, setup, model)
    copying, updating = (size / (model.bandwidth * 1e9) for size in _copies(profile, setup))
    # Transfers hide in part behind the arithmetic.
    return (
        setup.accumulation_steps * (max(computing, each_batch) + 0.3 * min(computing, each_batch) + copying)
        + once
        + updating
    )


def _expert_bytes(profile: Profile, setup: Setup) -> float:
    """A token's arithmetic uses few experts, but a micro-batch reads all of them, forward and backward."""
    dequantizing = (QUANTIZED["nf4"] + setup.itemsize) * (setup.quantize == "nf4")
    passes = 2 * (MLP_SLICES if setup.offloads_activations else 1)
    return passes * profile.weights.expert_weights * (setup.itemsize + dequantizing)


def _copies(profile: Profile, setup: Setup) -> tuple[float, float]:
    """Bytes read and written in the device's own memory: for every micro-batch, and in the update."""
    whole, world = profile.weights.whole, setup.world
    eight_bit = setup.optimizer == "adamw_8bit"  # It sums in bf16. Uncompiled, its update is some fifty kernels.
    summing = (6.0 if eight_bit else 10.0) * whole.trained
    updating = (16 if setup.compile else 500) if eight_bit else 46
    if setup.rules.shards_weights:  # Each weight is gathered twice, and its gradient packed before the sum.
        summing = 6 * setup.stored(whole) + (6 + 20 / world) * whole.trained
    shares = world if setup.rules.stage else 1
    return summing, updating * whole.trained / shares * (setup.offload == "none")


def _transfers(profile: Profile, setup: Setup, model: GpuModel) -> tuple[float, float]:
    """Seconds for every micro-batch, and once in a step."""
    whole, world = profile.weights.whole, setup.world
    weights, gradients = setup.stored(whole), setup.itemsize * whole.trained
    link = (1 - 1 / world) / min(model.link * 1e9, NETWORK if setup.nodes > 1 else float("inf"))
    each_batch = link * {"zero2": gradients, "zero3": 2 * weights + gradients}.get(setup.strategy, 0)
    each_batch += link * (2 * weights + 4 * whole.trained) * (setup.strategy == "fsdp")
    once = link * gradients * {"ddp": 2, "zero1": 3, "zero2": 1}.get(setup.strategy, 0)
    if setup.offload != "none":
        sums_on_device = setup.strategy == "zero1" or (setup.strategy == "zero2" and setup.itemsize == 2)
        moved = 4 * whole.trained * (not sums_on_device) + 2 * weights * setup.offloads_weights
        each_batch += moved / world / (model.pcie * 1e9)
        once += 44 * whole.trained / setup.nodes / HOST_MEMORY
    if setup.offload == "nvme":
        each_batch += 2 * weights / setup.nodes / NVME
        once += 32 * whole.trained / setup.nodes / NVME
    return each_batch, once
