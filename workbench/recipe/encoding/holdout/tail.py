from datasets import Dataset

from ...config import Config
from ...reading.rows import read_rows


def load_splits(cfg: Config) -> tuple[Dataset, Dataset | None]:
    """Hold out the end of the text, since lines picked at random would tear both parts. A few lines tell nothing."""
    lines = read_rows(cfg.train, cfg.dialects["train"], cfg.max_rows)
    kept = len(lines) - int(len(lines) * cfg.validation_share)
    if len(lines) - kept < 10:
        return lines, None
    return lines.select(range(kept)), lines.select(range(kept, len(lines)))
