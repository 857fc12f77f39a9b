"""Whether to use sequence packing, and how many packed sequences a micro-batch gets."""

import math
import random
from functools import lru_cache

from ...recipe.runtime.bin_packing import best_fit
from ...spec import Spec
from ...strategies import Packing

PACKED_MODELS = ("t5", "mt5")  # Their positions are relative, and they take a mask for each pair of tokens.
# Longer sequences are filled better, but attention spends more on pairs of tokens from different rows.
PACKED_LENGTHS = range(128, 513, 64)
DOUBLING_LENGTH = 2048  # About the length at which attention takes as long as all the rest.
ROWS_TRIED = 8192
WORTH_PACKING = 0.8  # The most tokens that packing may leave, as a share of those with padding to the longest row.


def plan_packing(spec: Spec, model_type: str, lengths: list[int], longest: int) -> Packing | None:
    """`lengths` is a sample of the rows' lengths in tokens."""
    suits = model_type in PACKED_MODELS and spec.pooling != "auto" and spec.compile is True and spec.quantize == "none"
    if not (suits and lengths) or longest > max(PACKED_LENGTHS) or spec.batch_size > ROWS_TRIED:
        return None
    sample = tuple(min(length, longest) for length in lengths)
    shapes = [
        (_sequences_per_step(sample, spec.batch_size, width), width) for width in PACKED_LENGTHS if width >= longest
    ]
    sequences, width = min(shapes, key=lambda shape: shape[0] * shape[1] * (1 + shape[1] / DOUBLING_LENGTH))
    if sequences * width > WORTH_PACKING * spec.batch_size * longest:
        return None
    return Packing(width, math.floor(sequences / spec.batch_size * 10**5) / 10**5)


@lru_cache(maxsize=64)
def _sequences_per_step(lengths: tuple[int, ...], batch_size: int, width: int) -> int:
    """Enough for nearly every step. One that needs more takes a whole further micro-batch."""
    draw = random.Random(0)
    steps = [draw.choices(lengths, k=batch_size) for _ in range(ROWS_TRIED // batch_size)]
    needed = sorted(len(best_fit(step, width)) for step in steps)
    return needed[len(needed) * 95 // 100]
