"""A rough speed: good for ranking set-ups, and no more."""

from dataclasses import replace

from ..cards import Card
from .profile import Profile, Shape
from .setup import Setup

# The share of a card's peak that large passes reach, compiled and not.
EFFICIENCY = {True: 0.46, False: 0.27}
FP32_EFFICIENCY = 0.7
FP8_GAIN = {True: 1.15, False: 0.6}
HALF_SPEED_TOKENS = 600  # A pass this small fills half of a card.
# Seconds that the host takes to issue one block's kernels, both ways.
BLOCK_SECONDS = {True: 0.0008, False: 0.002}
ZERO3_BLOCK_SECONDS = 0.012
# Bytes a second.
NETWORK, NVME, HOST_MEMORY = 12e9, 2e9, 40e9


def step_seconds(profile: Profile, setup: Setup, card: Card, typical: Shape) -> float:
    """`typical` is a usual pass's shape, where the set-up has the longest."""
    shape = setup.packed or replace(typical, rows=setup.shape.rows)
    compiled, tokens = setup.blocks_compiled, shape.rows * shape.length
    rate = card.fp32_tflops * FP32_EFFICIENCY if setup.precision == "fp32" else card.tflops * EFFICIENCY[compiled]
    rate *= 1e12 * tokens / (tokens + HALF_SPEED_TOKENS) * {"int8": 0.5, "nf4": 0.8}.get(setup.quantize, 1)
    rate *= FP8_GAIN[compiled] if setup.precision == "fp8" else 1
    issuing = profile.layers * (ZERO3_BLOCK_SECONDS if setup.strategy == "zero3" else BLOCK_SECONDS[compiled])
    computing = max(shape.size(profile.flops) / rate, issuing * (not setup.replayed)) * (1 + 0.3 * setup.recomputed)
    each_pass, once = _transfers(profile, setup, card)
    copying, updating = (size / (card.bandwidth * 1e9) for size in _copies(profile, setup))
    # Transfers hide in part behind the arithmetic.
    return setup.passes * (max(computing, each_pass) + 0.3 * min(computing, each_pass) + copying) + once + updating


def _copies(profile: Profile, setup: Setup) -> tuple[float, float]:
    """Bytes read and written in the device's own memory: in every pass, and in the update."""
    whole, world = profile.weights.whole, setup.world
    summing = 10.0 * whole.trained
    if setup.strategy in ("fsdp", "zero3"):  # Each weight is gathered twice, and its gradient packed before the sum.
        summing = 6 * setup.stored(whole) + (6 + 20 / world) * whole.trained
    shares = 1 if setup.strategy == "ddp" else world
    return summing, 46 * whole.trained / shares * (setup.offload == "none")


def _transfers(profile: Profile, setup: Setup, card: Card) -> tuple[float, float]:
    """Seconds in every pass, and once a step."""
    whole, world = profile.weights.whole, setup.world
    weights, gradients = setup.stored(whole), setup.itemsize * whole.trained
    link = (1 - 1 / world) / min(card.link * 1e9, NETWORK if setup.nodes > 1 else float("inf"))
    each_pass = link * {"zero2": gradients, "zero3": 2 * weights + gradients}.get(setup.strategy, 0)
    each_pass += link * (2 * weights + 4 * whole.trained) * (setup.strategy == "fsdp")
    once = link * gradients * {"ddp": 2, "zero1": 3, "zero2": 1}.get(setup.strategy, 0)
    if setup.offload != "none":
        sums_on_device = setup.strategy == "zero1" or (setup.strategy == "zero2" and setup.itemsize == 2)
        moved = 4 * whole.trained * (not sums_on_device) + 2 * weights * setup.offloads_weights
        each_pass += moved / world / (card.pcie * 1e9)
        once += 44 * whole.trained / setup.nodes / HOST_MEMORY
    if setup.offload == "nvme":
        each_pass += 2 * weights / setup.nodes / NVME
        once += 32 * whole.trained / setup.nodes / NVME
    return each_pass, once
