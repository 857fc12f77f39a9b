"""Whether to use sequence packing, and how many packed sequences a micro-batch gets."""

import math
import random
from collections.abc import Iterator
from functools import lru_cache

from ...models.facts import ModelFacts
from ...recipe.runtime.bin_packing import best_fit, deal_rows
from ...spec import Spec
from ...strategies import Packing
from ..problems import Problem

PACKED_MODELS = ("t5", "mt5")  # Their positions are relative, and they take a mask for each pair of tokens.
# Longer sequences are filled better, but attention spends more on pairs of tokens from different rows.
PACKED_LENGTHS = range(128, 513, 64)
DOUBLING_LENGTH = 2048  # About the length at which attention takes as long as all the rest.
ROWS_TRIED = 8192
WORTH_PACKING = 0.8  # The most tokens that packing may leave, as a share of those with padding to the longest row.
UNEQUAL_LOGITS = "this model does not give the same logits for packed rows as for padded ones"
OTHER_TASKS = "it serves only decoders, and a compiled T5 or mT5 classifier with short rows under DDP or FSDP"


def settle_packing(spec: Spec, model: ModelFacts, layout: str) -> Spec:
    """For a decoder. Whether T5's encoder is packed depends on the strategy, which is chosen later."""
    if model.architecture.kind != "decoder":
        return spec
    suits = model.packable and layout != "stream" and not _rescales(spec, model)
    return spec.replace(packing=spec.packing is not False and suits)


def _rescales(spec: Spec, model: ModelFacts) -> bool:
    """Packing spreads the long rows over all micro-batches, where they would change the short rows' result."""
    return int(spec.max_length) > (model.architecture.rescales_beyond or math.inf)


def unpacked_problems(asked: Spec, settled: Spec, model: ModelFacts, layout: str) -> Iterator[Problem]:
    if settled.packing or asked.packing is False:
        return
    if model.architecture.kind == "decoder" and layout != "stream":
        why = "a model's own code is not checked for it" if asked.trust_remote_code else UNEQUAL_LOGITS
        if model.packable and _rescales(settled, model):
            limit = model.architecture.rescales_beyond
            why = f"a row of over {limit:,} tokens rescales its neighbours' positions. Lower max_length to have it on"
    elif asked.packing is True:
        why = "running text has no padding" if layout == "stream" else OTHER_TASKS
    else:
        return
    message = f"Sequence packing is off, because {why}."
    yield Problem("warning", message, {"packing": "auto"}) if asked.packing is True else Problem("note", message)


@lru_cache(maxsize=256)
def tokens_per_row(lengths: tuple[int, ...], rows: int, micro_batches: int) -> float:
    """The limit of a decoder's micro-batch, for each of its `rows`. Nearly every step stays within it."""
    draw, size = random.Random(0), rows * micro_batches
    pool, fullest = lengths * math.ceil(size / len(lengths)), []
    for _ in range(min(max(ROWS_TRIED // size, 4), 200)):
        step = draw.sample(pool, size)
        fullest.append(max(sum(step[row] for row in batch) for batch in deal_rows(step, micro_batches, 1, math.inf)))
    return math.ceil(sorted(fullest)[len(fullest) * 95 // 100] / rows * 10) / 10


def plan_packing(spec: Spec, model_type: str, lengths: list[int], longest: int) -> Packing | None:
    """`lengths` is a sample of the rows' lengths in tokens."""
    suits = model_type in PACKED_MODELS and spec.pooling != "auto" and spec.compile is True and spec.quantize == "none"
    if not (suits and lengths and spec.packing) or longest > max(PACKED_LENGTHS) or spec.batch_size > ROWS_TRIED:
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
