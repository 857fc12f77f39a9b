from transformers import ByT5Tokenizer

from ...config import Config
from ...kinds import Tokenizer


def open_tokenizer(cfg: Config) -> Tokenizer:
    """One token a byte of UTF-8, which needs no files."""
    return ByT5Tokenizer()
