from ...config import Config
from ...kinds import Columns, Tokenizer
from ..prompt import fill_prompt


def encode(rows: Columns, cfg: Config, tokenizer: Tokenizer) -> Columns:
    tokens = tokenizer(*fill_prompt(cfg, rows), truncation=True, max_length=cfg.max_length, return_attention_mask=False)
    count = len(tokens["input_ids"])
    labels = [cfg.labels.index(label) for label in rows[cfg.target]] if cfg.target in rows else [0] * count
    return {**tokens, "labels": labels, "targets": [1] * count}
