"""A decoder's prompt and its answer."""

from ...config import Config
from ...kinds import IGNORE, Columns, Tokenizer
from ..prompt import fill_prompt
from .causal import fit_answers, fit_prompts, opening


def prompt_tokens(rows: Columns, cfg: Config, tokenizer: Tokenizer) -> list[list[int]]:
    start = opening(tokenizer)
    prompts = tokenizer(*fill_prompt(cfg, rows), add_special_tokens=False, verbose=False).input_ids
    return [start + ids for ids in prompts]


def encode(rows: Columns, cfg: Config, tokenizer: Tokenizer) -> Columns:
    """Only the answer is trained on, with the end token, from which the model learns to stop."""
    answers = tokenizer(rows[cfg.target], add_special_tokens=False, verbose=False).input_ids
    end = [tokenizer.eos_token_id]
    pairs = zip(prompt_tokens(rows, cfg, tokenizer), answers, strict=True)
    return fit_answers(
        cfg, [(prompt + answer + end, [IGNORE] * len(prompt) + answer + end) for prompt, answer in pairs]
    )


def encode_prompts(rows: Columns, cfg: Config, tokenizer: Tokenizer) -> Columns:
    return fit_prompts(cfg, prompt_tokens(rows, cfg, tokenizer))


def reference_answers(cfg: Config, rows: Columns) -> list[str] | None:
    return rows.get(cfg.target)
