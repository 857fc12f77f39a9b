from datasets import Dataset

from ...config import Config
from ...reading.rows import read_rows


def load_splits(cfg: Config) -> tuple[Dataset, Dataset | None]:
    training = read_rows(cfg.train, cfg.dialects["train"], cfg.max_rows)
    return training, read_rows(cfg.validation, cfg.dialects["validation"])
