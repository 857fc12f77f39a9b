from ...config import Config
from ...kinds import IGNORE, Columns, Tokenizer
from ..passages import passages
from .causal import fit_prompts, opening


def encode(rows: Columns, cfg: Config, tokenizer: Tokenizer) -> Columns:
    start, end = opening(tokenizer), [tokenizer.eos_token_id]
    inputs = [(start + ids + end)[: cfg.max_length] for ids in passages(rows, cfg, tokenizer, cfg.max_length)]
    labels = [[IGNORE, *ids[1:]] for ids in inputs]  # Nothing precedes the first token, so it cannot be predicted.
    return {"input_ids": inputs, "labels": labels, "targets": [len(ids) - 1 for ids in inputs]}


def encode_prompts(rows: Columns, cfg: Config, tokenizer: Tokenizer) -> Columns:
    start = opening(tokenizer)
    texts = passages(rows, cfg, tokenizer, cfg.max_length)
    return fit_prompts(cfg, [start + ids or [tokenizer.eos_token_id] for ids in texts])


def reference_answers(cfg: Config, rows: Columns) -> list[str] | None:
    return None
