"""An encoder-decoder's input and its answer."""

from ...config import Config
from ...kinds import Columns, Tokenizer
from ..prompt import fill_prompt


def encode(rows: Columns, cfg: Config, tokenizer: Tokenizer) -> Columns:
    labels = tokenizer(text_target=rows[cfg.target], truncation=True, max_length=cfg.max_target_length).input_ids
    return {**encode_prompts(rows, cfg, tokenizer), "labels": labels, "targets": list(map(len, labels))}


def encode_prompts(rows: Columns, cfg: Config, tokenizer: Tokenizer) -> Columns:
    return {"input_ids": tokenizer(*fill_prompt(cfg, rows), truncation=True, max_length=cfg.max_length).input_ids}


def reference_answers(cfg: Config, rows: Columns) -> list[str] | None:
    return rows.get(cfg.target)
