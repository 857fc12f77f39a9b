from datasets import Dataset

from ...config import Config
from ...reading.rows import read_rows


def load_splits(cfg: Config) -> tuple[Dataset, Dataset | None]:
    """The training rows, and a seeded share of them held out for validation."""
    rows = read_rows(cfg.train, cfg.dialects["train"], cfg.max_rows)
    if held := int(len(rows) * cfg.validation_share):
        parts = rows.train_test_split(test_size=held, seed=cfg.seed)
        return parts["train"], parts["test"]
    return rows, None
