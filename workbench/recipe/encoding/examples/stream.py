from ...config import Config
from ...kinds import IGNORE, Columns, Tokenizer
from ..passages import passages


def encode(rows: Columns, cfg: Config, tokenizer: Tokenizer) -> Columns:
    blocks = passages(rows, cfg, tokenizer, cfg.max_length)
    labels = [[IGNORE, *ids[1:]] for ids in blocks]  # Nothing precedes the first token, so it cannot be predicted.
    return {"input_ids": blocks, "labels": labels, "targets": [len(ids) - 1 for ids in blocks]}
