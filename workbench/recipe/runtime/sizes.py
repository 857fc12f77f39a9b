"""Sizes that the script works out. The planner needs the same ones, so this module imports no library."""

NF4_BLOCK = 64  # The weights that share one scale.


def largest_micro_batch(rows_per_device: int, at_most: int) -> int:
    """The largest micro-batch size that divides a device's share of the global batch."""
    sizes = range(1, min(rows_per_device, at_most) + 1)
    return max((rows for rows in sizes if rows_per_device % rows == 0), default=1)


def sums_gradients_in_fp32(accumulation_steps: int) -> bool:
    """For DDP in 16 bits. One 16-bit addition rounds no more than each gradient is rounded already. Many would."""
    return accumulation_steps > 2


def loss_slices(tokens: int, vocabulary: int, compiled: bool, head_trains: bool) -> int:
    """Larger slices are faster, above all where each adds to the head's gradient. Uncompiled, a logit takes more."""
    logits = tokens * vocabulary
    most = 2**28 if compiled else 2**26
    return max(-(-logits // most), 1 if head_trains else min(logits // 2**25, 4), 1)


MLP_SLICES = 4
OFFLOADED_PIECE = 2**22  # Activations go to the host in pieces of this many numbers.
MOMENT_BLOCK = 64  # adamw_8bit keeps a scale for so many of a moment's numbers.
SHARD_BYTES = 2**30  # A saved model's files are about this large, since each is first put together in memory.
PART_BYTES = 2**28  # And so are a checkpoint's.
COPIED_AT_ONCE = 2**24  # Weights go from their files to a GPU in pieces of this many numbers.


def blocks_updated_together(fused: bool) -> int:
    """For adamw_8bit. Unless its update is compiled, every operation in it makes a temporary of this size."""
    return 2**19 if fused else 2**16


def zero_bucket_size(parameters: int) -> int:
    """How many gradients ZeRO reduces together, and how many weights ZeRO-3 updates together."""
    return min(parameters, 200_000_000)


# Under ZeRO-1 and 2 with offload, each parameter group gets pinned buffers, which torch rounds up to a power of two.
# A rank's share of a group is kept just short of this many numbers, which wastes the least.
PINNED_GROUP_SIZE = 2**29
NVME_BUFFERS = 16  # There must be one for each weight in flight.


def nvme_buffer_size(largest_weight: int) -> int:
    """A buffer must hold any one weight, with room to align it."""
    return largest_weight + 2**20
