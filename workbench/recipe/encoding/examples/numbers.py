from ...config import Config
from ...kinds import Columns, Tokenizer
from ..prompt import fill_prompt


def encode(rows: Columns, cfg: Config, tokenizer: Tokenizer) -> Columns:
    tokens = tokenizer(*fill_prompt(cfg, rows), truncation=True, max_length=cfg.max_length, return_attention_mask=False)
    count = len(tokens["input_ids"])
    return {**tokens, "labels": list(map(float, rows.get(cfg.target, [0] * count))), "targets": [1] * count}
