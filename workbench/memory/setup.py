"""The choices that memory and speed depend on, all settled."""

import math
from dataclasses import dataclass, field
from typing import Any

from ..packing import Packing, can_replay
from ..spec import Checkpointing, recomputed_share
from .profile import Part, Shape

# Bytes a parameter. nf4 adds an fp32 scale for every 64.
QUANTIZED = {"int8": 1.0, "nf4": 0.5625}


@dataclass(frozen=True)
class Setup:
    strategy: str
    offload: str
    precision: str
    shape: Shape  # Of the largest pass.
    passes: int = 1
    world: int = 1
    nodes: int = 1
    checkpointing: Checkpointing = False
    compile: bool = False
    quantize: str = "none"
    evaluates: bool = True
    generated: int = 0  # The most tokens that a row holds while its answer is generated.
    zero_settings: dict[str, Any] = field(default_factory=dict)  # The user's own part of `zero_optimization`.
    packing: Packing | None = None

    @property
    def packed(self) -> Shape | None:
        """A training pass's lanes. Evaluation is not packed, nor are rows longer than a lane."""
        if not self.packing or self.shape.length > self.packing.lane_length:
            return None
        return Shape(math.ceil(self.shape.rows * self.packing.lanes_per_row), self.packing.lane_length)

    @property
    def replayed(self) -> bool:
        return bool(self.packed) and self.world == 1 and can_replay(self.strategy, self.precision, self.recomputed)

    @property
    def itemsize(self) -> int:
        return 4 if self.precision == "fp32" else 2

    @property
    def master(self) -> int:
        """Bytes a parameter of the fp32 copy that 16-bit training needs."""
        return 0 if self.precision == "fp32" else 4

    @property
    def recomputed(self) -> float:
        return recomputed_share(self.checkpointing)

    @property
    def checkpointed(self) -> str:
        """In words."""
        share = self.checkpointing
        return f"{share} checkpointed" if isinstance(share, str) else "checkpointed" * share

    @property
    def blocks_compiled(self) -> bool:
        return self.compile and self.strategy != "zero3"

    @property
    def offloads_weights(self) -> bool:
        return self.offload in ("all", "nvme")

    def stored(self, part: Part) -> float:
        """The bytes of these weights as the model computes with them."""
        saved = self.itemsize - QUANTIZED.get(self.quantize, self.itemsize)
        return part.parameters * self.itemsize - part.quantizable * saved

    def zero_count(self, key: str, default: float) -> float:
        value = self.zero_settings.get(key, default)
        return value if isinstance(value, int | float) else default
