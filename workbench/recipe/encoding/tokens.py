"""From the user's rows to tokens."""

from dataclasses import replace

from datasets import Dataset
from lightning.fabric import Fabric

from ..config import Config
from ..kinds import Tokenizer
from .chat_template import ensure_chat_template
from .examples import encode
from .languages import set_languages
from .tokenizer import open_tokenizer


def build_tokenizer(cfg: Config) -> Tokenizer:
    tokenizer = open_tokenizer(cfg)
    set_languages(cfg, tokenizer)
    ensure_chat_template(tokenizer)
    return tokenizer


def rows_at_once(rows: Dataset) -> int:
    """About half a million characters. Running text ends each such piece with a short row, so they must be long."""
    sample = rows[:1000]
    return min(max(2**19 * min(len(rows), 1000) // len(ascii(sample)), 1), 2**15)


def encode_all(cfg: Config, tokenizer: Tokenizer, rows: Dataset) -> Dataset:
    arguments, size = {"cfg": replace(cfg, out=""), "tokenizer": tokenizer}, rows_at_once(rows)
    return rows.map(encode, batched=True, batch_size=size, fn_kwargs=arguments, remove_columns=rows.column_names)


def tokenize(cfg: Config, fabric: Fabric, tokenizer: Tokenizer, rows: Dataset) -> Dataset:
    """One process a node fills the cache, and the others then read it."""
    with fabric.rank_zero_first(local=True):
        return encode_all(cfg, tokenizer, rows)
