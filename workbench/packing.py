"""What the script and the planner must agree on where short rows share lanes."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Packing:
    lane_length: int
    lanes_per_row: float


def can_replay(strategy: str, precision: str, recomputed: float) -> bool:
    """Whether a packed pass on one GPU is recorded as a CUDA graph."""
    return strategy == "ddp" and precision in ("bf16", "fp16") and not recomputed
