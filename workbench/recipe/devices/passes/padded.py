import numpy as np
import pyarrow as pa
from datasets import Dataset

from ...kinds import Batch
from ..batches import lengths_of, take_pass
from ..engine import Engine


def cut_passes(engine: Engine, examples: Dataset, indices: list[int], table: pa.Table) -> list[Batch]:
    """The longest rows go first, so that each pass holds like lengths, and little padding."""
    indices = [indices[place] for place in np.argsort(-lengths_of(table["input_ids"]), kind="stable")]
    return [take_pass(engine.cfg, engine, examples, indices, number) for number in range(engine.passes)]
