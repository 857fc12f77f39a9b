from transformers import AutoTokenizer

from ...config import Config
from ...kinds import Tokenizer


def open_tokenizer(cfg: Config) -> Tokenizer:
    tokenizer = AutoTokenizer.from_pretrained(cfg.tokenizer, trust_remote_code=cfg.trust_remote_code)
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    return tokenizer
