"""What the decoders' encodings share."""

from ...config import Config
from ...kinds import IGNORE, Columns, Tokenizer


def opening(tokenizer: Tokenizer) -> list[int]:
    """The start token, for a tokenizer that puts one before a text."""
    return [token for token in tokenizer("a").input_ids[:1] if token == tokenizer.bos_token_id]


def fit_answers(cfg: Config, examples: list[tuple[list[int], list[int]]]) -> Columns:
    """Cut (tokens, labels) to max_length. A long prompt loses its start, so that some answer always remains."""
    inputs, trained = [], []
    for ids, labels in examples:
        answer = next(index for index, label in enumerate(labels) if label != IGNORE)
        start = max(0, min(answer - cfg.max_length // 2, len(ids) - cfg.max_length))
        inputs.append(ids[start : start + cfg.max_length])
        trained.append([IGNORE, *labels[start + 1 : start + cfg.max_length]])
    return {"input_ids": inputs, "labels": trained, "targets": [len(row) - row.count(IGNORE) for row in trained]}


def fit_prompts(cfg: Config, prompts: list[list[int]]) -> Columns:
    """Keep the end of a long prompt, and leave the answer some room."""
    return {"input_ids": [ids[-max(cfg.max_length - cfg.max_target_length, cfg.max_length // 2) :] for ids in prompts]}
