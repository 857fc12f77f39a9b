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


def tokenize(cfg: Config, fabric: Fabric, tokenizer: Tokenizer, rows: Dataset) -> Dataset:
    """One process a node fills the cache, and the others then read it."""
    arguments = {"cfg": replace(cfg, out=""), "tokenizer": tokenizer}
    with fabric.rank_zero_first(local=True):
        return rows.map(encode, batched=True, fn_kwargs=arguments, remove_columns=rows.column_names)
