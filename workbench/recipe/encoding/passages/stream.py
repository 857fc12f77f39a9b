from ...config import Config
from ...kinds import Columns, Tokenizer


def passages(rows: Columns, cfg: Config, tokenizer: Tokenizer, length: int) -> list[list[int]]:
    """Join the lines and cut them into blocks. A single token left over holds nothing to predict."""
    ids = tokenizer("".join(rows["text"]), add_special_tokens=False, verbose=False).input_ids
    return [ids[start : start + length] for start in range(0, len(ids) - 1, length)]
