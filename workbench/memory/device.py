"""The peak of one device's memory."""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Any

from .loss import size_at
from .profile import Moment, Phase, Profile, Shape
from .setup import Setup
from .strategies import footprint, trained_bytes

MIB = 2**20
WORKSPACES = 64 * MIB  # cuBLAS takes one for the forward pass's thread, and one for the backward pass's.
# What torch's count of allocated memory leaves out.
DRIVER_AND_CONTEXT = 1320 * MIB
COMMUNICATOR = 500 * MIB  # NCCL's. DeepSpeed opens a second.
PEER_BUFFERS = 1024 * MIB  # An allowance for NCCL's buffers between GPUs.
# The allocator's slack: a share of the peak, and what it keeps of the largest tensors, such as logits.
SLACK_SHARE, CACHED_SHARE, MOST_CACHED = 0.03, 0.35, 1792 * MIB
# Validation runs uncompiled, and makes fp32 logits that fit in none of the gaps that compiled training leaves.
MOST_FOR_LOGITS = 1024 * MIB
SPLIT_SHARE = 0.75


@dataclass(frozen=True)
class DeviceMemory:
    """Bytes. The first three are counted as the ZeRO paper counts them, and what else they need is in `buffers`.

    Gradients build up as activations are freed, so the parts may add up to more than the peak.
    """

    weights: int
    gradients: int
    optimizer: int
    activations: int
    buffers: int
    peak: int  # Of what torch allocates, which is what a run reports.
    needed: int  # With the allocator's slack and the CUDA context.


def device_memory(profile: Profile, setup: Setup) -> DeviceMemory:
    usual = _device_memory(profile, setup)
    if setup.accumulation_steps > 1 or setup.without_padding.filled == 1:
        return usual
    # A step with too many tokens is packed into two micro-batches, and the second runs beside the first's gradients.
    split = replace(setup, accumulation_steps=2, tokens_per_row=SPLIT_SHARE * setup.tokens_per_row)
    return replace(usual, needed=max(usual.needed, _device_memory(profile, split).needed))


def _device_memory(profile: Profile, setup: Setup) -> DeviceMemory:
    weights, held = profile.weights, footprint(profile.weights, setup)
    fullest = _pass_peak(profile, setup, held.in_pass, held.reduces_from)
    scored = [setup.without_padding, *[setup.shape] * bool(setup.generated)]  # Prompts to generate from are padded.
    sizes = (
        size_at(at, shape, setup.itemsize, profile.itemsize, False) for at in profile.evaluation for shape in scored
    )
    evaluation = max(sizes)
    evaluation *= setup.evaluates
    cache = setup.shape.rows * setup.generated * profile.cache_width * setup.itemsize
    unpacked = setup.itemsize * weights.dequantized(setup.quantize)
    above_rest = max(fullest, evaluation + cache + held.in_evaluation) + unpacked
    if setup.cuda_graphs:  # A graph keeps its memory to itself, and is captured beside a warm-up's gradients.
        above_rest = fullest + setup.itemsize * weights.whole.trained + evaluation
    peak = max(held.resting + max(above_rest, held.in_update) + WORKSPACES, held.at_start)

    activations = _pass_peak(profile, setup, lambda _: 0)
    parts = [*_states(profile, setup), activations]
    context = DRIVER_AND_CONTEXT + COMMUNICATOR * (1 + setup.rules.uses_deepspeed) + PEER_BUFFERS * (setup.world > 1)
    slack = SLACK_SHARE * peak + min(CACHED_SHARE * peak, MOST_CACHED)
    slack += min(evaluation, MOST_FOR_LOGITS) * setup.compile
    apart = held.resting + held.in_evaluation + activations + held.on_side_streams + WORKSPACES
    reserved = max(peak, apart) if held.on_side_streams else peak
    return DeviceMemory(*map(round, [*parts, max(peak - sum(parts), 0), peak, reserved + context + slack]))


def _moment_at(moments: list[Moment], gradients: float, shape: Shape) -> list[Moment]:
    """The trace keeps few moments among the blocks, where the activations fall evenly from one to the next."""
    backward = [moment for moment in moments if moment.phase == "backward"]
    backward.sort(key=lambda moment: (moment.gradients, shape.size(moment.live)))
    for before, after in pairwise(backward):
        if before.gradients < gradients < after.gradients:
            way = (gradients - before.gradients) / (after.gradients - before.gradients)
            live = {
                powers: (1 - way) * before.live.get(powers, 0) + way * after.live.get(powers, 0)
                for powers in before.live | after.live
            }
            return [Moment("backward", live, gradients)]
    return []


def _pass_peak(profile: Profile, setup: Setup, beside: Callable[[Moment], float], reduces_from: float = 1) -> float:
    """The peak of a forward and backward pass: the activations, and what is held `beside` them."""
    shape = setup.packed or setup.without_padding

    def by_stage(checkpointed: bool) -> dict[tuple[Phase, bool], float]:
        traced: dict[Any, list[Moment]] = profile.training
        key = (setup.blocks_compiled, "offload" if setup.offloads_activations else checkpointed)
        moments = traced.get(key) or traced[False, checkpointed]
        peaks: dict[tuple[Phase, bool], float] = defaultdict(float)
        for moment in [*moments, *_moment_at(moments, reduces_from, shape)]:
            size = size_at(moment, shape, setup.itemsize, profile.itemsize, setup.compile) + beside(moment)
            peaks[moment.stage] = max(peaks[moment.stage], size)
        return peaks

    share = setup.checkpointed_share
    if share in (0, 1):
        return max(by_stage(bool(share)).values())
    kept, checkpointed = by_stage(False), by_stage(True)
    return max((1 - share) * size + share * checkpointed.get(stage, size) for stage, size in kept.items())


def _states(profile: Profile, setup: Setup) -> list[float]:
    whole = profile.weights.whole
    stage = setup.rules.stage
    scales, stored = setup.scales(whole), setup.stored(whole) - setup.left_on_host(profile.weights)
    weights = scales + (stored - scales) / (setup.world if stage == 3 else 1)
    gradients = setup.itemsize * whole.trained / (setup.world if stage >= 2 else 1)
    optimizer = (setup.master + trained_bytes(setup)[1]) * whole.trained / (setup.world if stage else 1)
    if setup.offload == "none":
        return [weights, gradients, optimizer]
    return [scales if setup.offloads_weights else weights, gradients if stage == 1 else 0, 0]
