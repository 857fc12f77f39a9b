from functools import cache

from datasets import Dataset

from ..devices.engine import Engine
from ..encoding.tokens import tokenize
from ..kinds import Tokenizer


@cache
def examples_of(engine: Engine, tokenizer: Tokenizer, rows: Dataset) -> Dataset:
    """Finding them in the disk's cache would hash the whole tokenizer at every validation."""
    return tokenize(engine.cfg, engine.fabric, tokenizer, rows)
