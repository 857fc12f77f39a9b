"""What each strategy holds on a device besides the activations, as read from its source and measured on a GPU."""

from collections.abc import Callable
from dataclasses import dataclass

from .profile import Moment, Weights
from .setup import Setup

ADAM = 8  # Bytes a trained parameter: two fp32 moments.


@dataclass(frozen=True)
class Footprint:
    resting: float  # Between steps.
    in_pass: Callable[[Moment], float]  # On top of that, in the step's fullest pass.
    in_evaluation: float = 0
    in_update: float = 0  # The most that it adds with no activations alive: reducing, updating, gathering to save.
    at_start: float = 0  # In all, while the model is placed.


def footprint(weights: Weights, setup: Setup) -> Footprint:
    return {"ddp": _ddp, "fsdp": _fsdp, "zero3": _zero3}.get(setup.strategy, _zero12)(weights, setup)


def zero_bucket(weights: Weights, setup: Setup, key: str = "reduce_bucket_size") -> float:
    return setup.zero_count(key, min(weights.whole.parameters, 200_000_000))


def _backward(moment: Moment) -> bool:
    return moment.phase in ("backward", "embeddings") or moment.gradients > 0


def _ddp(weights: Weights, setup: Setup) -> Footprint:
    trained, size, several = weights.whole.trained, setup.itemsize, setup.passes > 1
    model = setup.stored(weights.whole)
    if setup.precision == "fp32":
        buckets = 4 * trained
        return Footprint(model + ADAM * trained + buckets, lambda m: 4 * trained * (several or m.gradients), 0, buckets)
    synced = setup.world > 1
    resting = model + (4 + ADAM + size * synced) * trained

    def in_pass(moment: Moment) -> float:
        if synced and setup.passes == 2:  # The first pass's sum goes back to the model for the second.
            return size * trained
        return (4 * several + size * moment.gradients * (synced or not several)) * trained

    update = (4 + size * (synced and setup.passes > 2)) * trained
    return Footprint(resting, in_pass, 0, max(update, 4 * trained + size * weights.largest.trained))


def _fsdp(weights: Weights, setup: Setup) -> Footprint:
    world, size, whole, root, block = setup.world, setup.itemsize, weights.whole, weights.outside, weights.block
    kept = 0 if setup.offloads_weights else 1 / world
    shards = setup.stored(whole) + (4 - size) * whole.trained
    reduced = (4 + 4 / world) * block.trained  # The last block's gradients are still on their way.

    def in_pass(moment: Moment) -> float:
        in_blocks = max(moment.gradients * whole.trained - root.trained * (moment.phase == "embeddings"), 0)
        gradients = 4 * kept * (whole.trained if setup.passes > 1 else in_blocks)
        gathered = {"forward": 2, "head": world > 1, "backward": 2, "embeddings": 0}[moment.phase] * setup.stored(block)
        unreduced = {"backward": size * block.trained + reduced, "embeddings": reduced}.get(moment.phase, 0)
        return gradients + setup.stored(root) + gathered + unreduced

    waiting = 4 * kept * (whole.trained - root.trained * (setup.passes == 1))
    reducing_root = waiting + max(size + 4, 4 + 4 / world) * root.trained
    saving = setup.stored(root) + (8 + 4 / world) * weights.largest.parameters
    return Footprint(
        kept * (shards + ADAM * whole.trained),
        in_pass,
        in_evaluation=setup.stored(root) + 2 * setup.stored(block),
        in_update=max(reducing_root, saving),
        at_start=kept * shards + 4 * root.parameters,
    )


def _zero12(weights: Weights, setup: Setup) -> Footprint:
    trained, size, world, several = weights.whole.trained, setup.itemsize, setup.world, setup.passes > 1
    model, offloaded = setup.stored(weights.whole), setup.offload != "none"
    resting = model + (size * weights.largest.trained if offloaded else (4 + ADAM) * trained / world)
    if (
        setup.strategy == "zero1" and setup.precision in ("bf16", "fp8") and not offloaded
    ):  # DeepSpeed's own bf16 optimizer.
        return Footprint(resting + 4 * trained, lambda _: 0, 0, 4 * min(trained, 5e8))
    # The fp32 sum of 16-bit gradients stays on the device until the step's end, even under offload.
    summed = 0 if offloaded and size == 4 else 4 * trained / world
    norm = 8 * min(weights.largest.trained, trained / world)  # Taken in fp64.
    buffers = 1 + bool(setup.zero_settings.get("overlap_comm"))
    if setup.strategy == "zero1":
        bucket = 4 * zero_bucket(weights, setup) * buffers

        def whole_gradients(moment: Moment) -> float:
            return 4 * trained * (several or moment.gradients) + bucket * (size == 2 and (several or _backward(moment)))

        return Footprint(resting, whole_gradients, 0, max(4 * trained + bucket, norm) + summed)
    bucket = size * zero_bucket(weights, setup)
    copies = 2 if size == 4 else 1  # In fp32 each pass's share is made apart from the sum, and so is the update's.

    def in_pass(moment: Moment) -> float:
        if not _backward(moment):
            return summed * several
        reducing = min(bucket, size * trained) * (moment.gradients > 0.5)
        return summed * (copies if several else 1) + bucket * buffers + reducing

    return Footprint(resting, in_pass, 0, max(summed * copies, summed + norm, 8 * weights.largest.parameters))


def _zero3(weights: Weights, setup: Setup) -> Footprint:
    trained, size, world = weights.whole.trained, setup.itemsize, setup.world
    model, bucket = setup.stored(weights.whole), zero_bucket(weights, setup)
    resting = size * bucket + (0 if setup.offloads_weights else model / world)
    resting += (4 + 4 + ADAM) * trained / world if setup.offload == "none" else 0
    # A weight stays gathered if the backward pass will want it again soon enough.
    near = min(setup.zero_count("stage3_max_reuse_distance", 1e9) / 2, weights.whole.parameters)
    gathered = near * model / weights.whole.parameters
    ahead = size * (setup.zero_count("stage3_prefetch_bucket_size", 5e7) + weights.largest_in_block)
    if world == 1 and not setup.offloads_weights:  # The one share is the whole weight.
        gathered = ahead = 0
    reducing = (size + 4 / world) * min(trained, bucket)

    def in_pass(moment: Moment) -> float:
        if moment.phase == "embeddings":
            return setup.stored(weights.outside) + reducing
        return gathered + ahead + reducing * (moment.phase == "backward")

    group = min(trained / world, zero_bucket(weights, setup, "sub_group_size") + weights.largest.trained / world)
    update = 4 * group if setup.offload == "none" else 0
    return Footprint(
        resting, in_pass, ahead + size * weights.largest.parameters, max(update, 8 * weights.largest.parameters)
    )
