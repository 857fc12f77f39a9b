"""Whether short rows share lanes, and how many lanes a pass gets."""

import math
import random
from functools import lru_cache

from ..packing import Packing
from ..recipe.devices.lanes import fill_lanes
from ..spec import Spec

PACKED_MODELS = ("t5", "mt5")  # Their positions are relative, and they take a mask for each pair of tokens.
PACKED_STRATEGIES = ("ddp", "fsdp")  # DeepSpeed wants the same number of passes in every step.
LANE_LENGTHS = range(128, 513, 64)  # Longer lanes are filled better, but their attention compares more strangers.
DOUBLING_LENGTH = 2048  # About the lane in which attention takes as long as all the rest.
ROWS_TRIED = 8192
WORTH_PACKING = 0.8  # Of the tokens in a pass that is padded to the longest row.


def plan_packing(spec: Spec, model_type: str, lengths: list[int], longest: int) -> Packing | None:
    """`lengths` is a sample of the rows' tokens."""
    suits = model_type in PACKED_MODELS and spec.pooling != "auto" and spec.compile is True and spec.quantize == "none"
    if not (suits and lengths) or longest > max(LANE_LENGTHS) or spec.batch_size > ROWS_TRIED:
        return None
    sample = tuple(min(length, longest) for length in lengths)
    shapes = [(_lanes_a_step(sample, spec.batch_size, width), width) for width in LANE_LENGTHS if width >= longest]
    lanes, width = min(shapes, key=lambda shape: shape[0] * shape[1] * (1 + shape[1] / DOUBLING_LENGTH))
    if lanes * width > WORTH_PACKING * spec.batch_size * longest:
        return None
    return Packing(width, math.floor(lanes / spec.batch_size * 10**5) / 10**5)


@lru_cache(maxsize=64)
def _lanes_a_step(lengths: tuple[int, ...], batch_size: int, width: int) -> int:
    """Enough for nearly every step. One that needs more takes a whole further pass."""
    draw = random.Random(0)
    steps = [draw.choices(lengths, k=batch_size) for _ in range(ROWS_TRIED // batch_size)]
    needed = sorted(len(fill_lanes(step, width)) for step in steps)
    return needed[len(needed) * 95 // 100]
