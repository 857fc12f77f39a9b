"""What each strategy holds on a device besides the activations, as read from its source and measured on a GPU."""

from collections.abc import Callable
from dataclasses import dataclass

from ..recipe.runtime.sizes import MOMENT_BLOCK, blocks_updated_together, sums_gradients_in_fp32, zero_bucket_size
from .profile import Moment, Weights
from .setup import Setup

ADAM = 8  # Bytes per trained parameter: two fp32 moments.
ADAM_8BIT = 2 + 4 / MOMENT_BLOCK  # Two 8-bit moments, each with a bf16 scale for every block.
NORM = 8  # Bytes per number: DeepSpeed takes a gradient's norm on an fp64 copy.


@dataclass(frozen=True)
class Footprint:
    resting: float  # Between steps.
    in_pass: Callable[[Moment], float]  # On top of that, in the step's fullest micro-batch.
    in_evaluation: float = 0
    in_update: float = 0  # The most that it adds with no activations alive: reducing, updating, gathering to save.
    at_start: float = 0  # In all, while the model is placed.
    reduces_from: float = 1  # The share of the gradients that are made when the first bucket of them is reduced.
    on_side_streams: float = 0  # The allocator caches for each stream apart, so the activations cannot reuse this.


@dataclass(frozen=True)
class Bucket:
    """Gradients that ZeRO reduces together."""

    numbers: float
    largest: float


def footprint(weights: Weights, setup: Setup) -> Footprint:
    strategies = {"ddp": _ddp, "fsdp": _fsdp, "zero1": _zero1, "zero2": _zero2, "zero3": _zero3}
    return strategies[setup.strategy](weights, setup)


def trained_bytes(setup: Setup) -> tuple[int, float]:
    """Bytes per trained parameter: of the copy that the optimizer updates, and of its moments."""
    return (2, ADAM_8BIT) if setup.optimizer == "adamw_8bit" else (4, ADAM)


def _update_temporaries(weights: Weights, setup: Setup) -> float:
    """adamw_8bit updates a slice at a time. Compiled, that makes at most a few fp32 tensors, and else a dozen."""
    numbers = min(MOMENT_BLOCK * blocks_updated_together(setup.compile), weights.largest.trained)
    return 4 * numbers * (3 if setup.compile else 12) * (setup.optimizer == "adamw_8bit")


def _placing(weights: Weights, setup: Setup) -> float:
    """A weight is whole before it is quantized, and a layer's experts are there twice while they are stacked."""
    return 2 * setup.itemsize * weights.largest_in_block


def zero_bucket(weights: Weights, setup: Setup, key: str = "reduce_bucket_size") -> float:
    return setup.zero_count(key, zero_bucket_size(weights.whole.parameters))


def _backward(moment: Moment) -> bool:
    return moment.phase in ("backward", "embeddings") or moment.gradients > 0


def _embedding_and_head(weights: Weights) -> tuple[int, int]:
    """The trained numbers whose gradients come last and first. A tied head's come last, as the embedding's."""
    embedding = min(weights.largest.trained, weights.outside.trained)
    return embedding, embedding * (weights.outside.trained >= 2 * embedding)


def _buckets(weights: Weights, setup: Setup) -> tuple[Bucket | None, Bucket, Bucket]:
    """A bucket is reduced when the next gradient does not fit.

    Gives the first that fills among the blocks, the one that the embedding's gradient pushes out, and the last.
    """
    room, (embedding, head) = zero_bucket(weights, setup), _embedding_and_head(weights)
    in_block = min(weights.largest_in_block, weights.largest.trained)
    first, waiting = None, Bucket(weights.whole.trained - embedding, max(head, in_block))
    if waiting.numbers > room:
        first = Bucket(max(room, head), waiting.largest)
        waiting = Bucket((waiting.numbers - first.numbers) % max(room, 1), in_block)
    if waiting.numbers + embedding > room:
        return first, waiting, Bucket(embedding, embedding)
    return first, Bucket(0, 0), Bucket(waiting.numbers + embedding, max(waiting.largest, embedding))


def _ddp(weights: Weights, setup: Setup) -> Footprint:
    trained, size, synced = weights.whole.trained, setup.itemsize, setup.world > 1
    model = setup.stored(weights.whole) - setup.left_on_host(weights)
    resting = model + (setup.master + trained_bytes(setup)[1]) * trained
    resting += size * trained * synced  # DDP's buckets.
    fp32_sum = bool(setup.master) and sums_gradients_in_fp32(setup.accumulation_steps)

    def in_pass(moment: Moment) -> float:
        if fp32_sum:
            return (4 + size * moment.gradients * synced) * trained
        return size * trained * (setup.accumulation_steps > 1 or moment.gradients)

    # Uncompiled, every gradient is cast to fp32 for the update.
    in_fp32 = 4 * trained + size * weights.largest.trained if setup.master and not setup.compile else 0
    gradients = max(in_fp32, (4 if fp32_sum else size) * trained)
    updating = gradients + _update_temporaries(weights, setup)
    return Footprint(resting, in_pass, in_update=updating, at_start=model + _placing(weights, setup))


def _fsdp(weights: Weights, setup: Setup) -> Footprint:
    world, size, whole, root, block = setup.world, setup.itemsize, weights.whole, weights.outside, weights.block
    kept = 0 if setup.offloads_weights else 1 / world
    updated, moments = trained_bytes(setup)  # The shards of the gradients are of the same size as the weights'.
    scales = setup.scales(whole)
    shards = setup.stored(whole) - scales + (updated - size) * whole.trained
    reduced = (4 + 4 / world) * block.trained  # The last block's gradients are still on their way.
    head = _embedding_and_head(weights)[1]

    def in_pass(moment: Moment) -> float:
        made = moment.gradients * whole.trained
        in_root = min(made, head)  # An untied head's gradient stays whole until the root is reduced, last of all.
        in_blocks = min(made - in_root, whole.trained - root.trained)
        gradients = updated * kept * (whole.trained if setup.accumulation_steps > 1 else in_blocks)
        gathered = {"forward": 2, "head": world > 1, "backward": 2, "embeddings": 0}[moment.phase] * setup.stored(block)
        unreduced = {"backward": size * block.trained + reduced, "embeddings": reduced}.get(moment.phase, 0)
        return gradients + size * in_root + setup.stored(root) + gathered + unreduced

    waiting = updated * kept * (whole.trained - root.trained * (setup.accumulation_steps == 1))
    reducing_root = waiting + max(size + 4, 4 + 4 / world) * root.trained
    saving = setup.stored(root) + updated * (2 + 1 / world) * weights.largest.parameters
    updating = kept * updated * whole.trained + _update_temporaries(weights, setup) * (kept > 0)
    placing = max(updated * root.parameters, setup.stored(block) + _placing(weights, setup))
    return Footprint(
        scales + kept * (shards + moments * whole.trained),
        in_pass,
        in_evaluation=setup.stored(root) + 2 * setup.stored(block),
        in_update=max(reducing_root, saving, updating),
        at_start=scales + kept * shards + placing,
    )


def _zero12_states(weights: Weights, setup: Setup) -> tuple[float, float, float]:
    """What rests on the device, a step's fp32 sum of gradients, and the copy that their norm is taken on."""
    share, offloaded = weights.whole.trained / setup.world, setup.offload != "none"
    optimizer = setup.itemsize * weights.largest.trained if offloaded else (4 + ADAM) * share
    # The sum of 16-bit gradients stays on the device until the step's end, even under offload.
    summed = 0 if offloaded and setup.itemsize == 4 else 4 * share
    return setup.stored(weights.whole) + optimizer, summed, NORM * min(weights.largest.trained, share)


def _zero12_buffers(weights: Weights, setup: Setup) -> float:
    return zero_bucket(weights, setup) * (1 + bool(setup.zero_settings.get("overlap_comm")))


def _zero1(weights: Weights, setup: Setup) -> Footprint:
    trained, size, several = weights.whole.trained, setup.itemsize, setup.accumulation_steps > 1
    resting, summed, norm = _zero12_states(weights, setup)
    if setup.precision in ("bf16", "fp8") and setup.offload == "none":
        # DeepSpeed's own bf16 optimizer keeps whole gradients in bf16 until the update, beside their fp32 sum. It sends
        # the sum as a bf16 copy, even on one device, and first joins its groups unless the main one fills a message.
        joined = 4 * trained * (trained < 5e8)
        return Footprint(
            resting + 4 * trained,
            lambda moment: size * trained * (several or moment.gradients),
            in_update=2 * size * trained + joined,
        )
    bucket = 4 * _zero12_buffers(weights, setup)

    def in_pass(moment: Moment) -> float:
        return 4 * trained * (several or moment.gradients) + bucket * (size == 2 and (several or _backward(moment)))

    return Footprint(resting, in_pass, in_update=max(4 * trained + bucket, norm) + summed)


def _zero2(weights: Weights, setup: Setup) -> Footprint:
    size, several, offloaded = setup.itemsize, setup.accumulation_steps > 1, setup.offload != "none"
    resting, summed, norm = _zero12_states(weights, setup)
    buffers = size * _zero12_buffers(weights, setup)
    first, pushed_out, last = _buckets(weights, setup)
    reduces_from = first.numbers / weights.whole.trained if first else 1
    # Room for a micro-batch's share is made as its first bucket is reduced; in fp32, apart from the earlier ones' sum.
    earlier = summed * several
    shares = summed + earlier * (size == 4)

    def reducing(bucket: Bucket) -> float:
        """Among several devices the pieces are joined in a copy. Offload in fp32 takes each one's norm at once."""
        piece = min(bucket.largest, weights.whole.trained / setup.world)
        return shares + max(size * bucket.numbers * (setup.world > 1), NORM * piece * (offloaded and size == 4))

    def in_pass(moment: Moment) -> float:
        if not _backward(moment):
            return earlier
        if moment.phase == "embeddings":
            return buffers + (shares if first else earlier)
        return buffers + (reducing(first) if first and moment.gradients >= reduces_from else earlier)

    ending = buffers + max(reducing(pushed_out) + size * last.numbers * (pushed_out.numbers > 0), reducing(last))
    # Under offload the norm is taken before the buffers are freed. In fp32 the update joins the sum in a copy.
    update = summed + max(norm + buffers * offloaded, summed * (size == 4))
    return Footprint(
        resting, in_pass, in_update=max(ending, update, 8 * weights.largest.parameters), reduces_from=reduces_from
    )


def _zero3(weights: Weights, setup: Setup) -> Footprint:
    whole, size, world, offloaded = weights.whole, setup.itemsize, setup.world, setup.offload != "none"
    model, on_disk = setup.stored(whole) - setup.scales(whole), setup.offload == "nvme"
    resting = setup.scales(whole) + size * zero_bucket(weights, setup)
    resting += 0 if setup.offloads_weights else model / world
    resting += 0 if offloaded else (4 + 4 + ADAM) * whole.trained / world
    copied = world > 1 or setup.offloads_weights  # Else the one share is the whole weight.
    # A weight stays gathered if the backward pass will want it again soon enough.
    near = 0 if on_disk else min(setup.zero_count("stage3_max_reuse_distance", 1e9) / 2, whole.parameters)
    prefetched = setup.zero_count("stage3_prefetch_bucket_size", 0 if on_disk else 5e7)
    ahead = prefetched + weights.largest_in_block
    # Every module that runs fetches another bucket, which is more than it uses, until this many are gathered.
    filled = setup.zero_count("stage3_max_live_parameters", 1e9) + weights.largest_in_block if prefetched else 0
    first, pushed_out, last = _buckets(weights, setup)
    reduces_from = first.numbers / whole.trained if first else 1

    def gathered(in_use: float, passed: float = 0) -> float:
        """The backward pass lets go of the share that it has `passed`."""
        left = max(whole.parameters * (1 - passed), in_use)
        wanted = max(near - passed * whole.parameters, in_use) + ahead
        return copied * model / whole.parameters * min(max(wanted, filled), left)

    def reducing(bucket: Bucket) -> float:
        """The bucket is joined in a copy, and this rank's share of that is cast to fp32.

        Under offload each weight's sum then comes back from the host for its norm, 250 M numbers at a time. Those that
        are bound for a disk wait on the device for the rest of their bucket.
        """
        joined, share, piece = size * bucket.numbers, bucket.numbers / world, bucket.largest / world
        in_fp32 = 4 * share * (size == 2)
        norm = (4 * (share if on_disk else piece) + NORM * min(piece, 2.5e8)) * offloaded
        outlives = size == 4 or bucket.numbers > zero_bucket(weights, setup)  # As the share, or the gradient itself.
        return in_fp32 + (joined + norm if outlives else max(joined, norm))

    embedding = gathered(min(weights.largest.parameters, weights.outside.parameters), passed=1)
    at_head = gathered(weights.largest.parameters)

    def in_pass(moment: Moment) -> float:
        if moment.phase == "embeddings":
            return embedding
        if moment.phase != "backward":
            return at_head
        full = reducing(first) if first and moment.gradients >= reduces_from else 0
        return gathered(weights.largest_in_block, moment.gradients) + full

    ending = embedding + max(reducing(pushed_out) + size * last.numbers * (pushed_out.numbers > 0), reducing(last))
    group = min(whole.trained, world * zero_bucket(weights, setup, "sub_group_size") + weights.largest.trained) / world
    update = 0 if offloaded else 4 * group
    return Footprint(
        resting,
        in_pass,
        in_evaluation=at_head,
        in_update=max(ending, update, 8 * weights.largest.parameters),
        reduces_from=reduces_from,
        on_side_streams=max(reducing(bucket) for bucket in (first, pushed_out, last) if bucket),
    )
