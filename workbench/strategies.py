"""What each strategy can do. The script, the planner's rules and the memory estimate all go by this table."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Strategy:
    title: str
    stage: int  # What is sharded, as ZeRO counts it: 1 is the optimizer state, 2 adds the gradients, 3 the weights.
    offloads: tuple[str, ...]
    uses_deepspeed: bool = False
    # DeepSpeed gathers weights from inside the blocks, which rules out compiling them, and fp8.
    gathers_inside_blocks: bool = False

    @property
    def shards_weights(self) -> bool:
        return self.stage == 3

    @property
    def can_pack(self) -> bool:
        """DeepSpeed wants the same number of micro-batches in every step, which sequence packing does not give."""
        return not self.uses_deepspeed

    def takes(self, quantize: str) -> bool:
        return not (quantize == "int8" and self.shards_weights)

    def loads_on_every_rank(self, quantize: str) -> bool:
        """Otherwise rank 0 may be the only one to read the weights, which quantized ones do not allow."""
        return self.stage == 0 or quantize != "none"

    def leaves_embedding_on_host(self, quantize: str, checkpointed_share: float) -> bool:
        """The GPU waits for each lookup, so this is only for runs that already give up speed to save memory."""
        return self.stage == 0 and quantize != "none" and checkpointed_share == 1

    def uses_cuda_graphs(self, precision: str, checkpointed_share: float) -> bool:
        """Whether a packed micro-batch on one GPU is captured as a CUDA graph."""
        return self.stage == 0 and precision in ("bf16", "fp16") and not checkpointed_share


STRATEGIES = {
    "ddp": Strategy("DDP", 0, ("none",)),
    "fsdp": Strategy("FSDP", 3, ("none", "all")),
    "zero1": Strategy("ZeRO-1", 1, ("none", "optimizer"), uses_deepspeed=True),
    "zero2": Strategy("ZeRO-2", 2, ("none", "optimizer"), uses_deepspeed=True),
    "zero3": Strategy(
        "ZeRO-3", 3, ("none", "optimizer", "all", "nvme"), uses_deepspeed=True, gathers_inside_blocks=True
    ),
}


@dataclass(frozen=True)
class Packing:
    """The shape of a packed micro-batch."""

    sequence_length: int
    sequences_per_row: float
