from ...config import Config
from ...kinds import Columns, Tokenizer
from ..prompt import fill_prompt


def passages(rows: Columns, cfg: Config, tokenizer: Tokenizer, length: int) -> list[list[int]]:
    """A row is a passage, whatever its length."""
    return tokenizer(*fill_prompt(cfg, rows), add_special_tokens=False, verbose=False).input_ids
