"""The training and validation rows, and their tokens."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any, TypeAlias

from datasets import Dataset

from ..choices import chosen
from ..common import Columns, Tokenizer
from ..job.config import Config
from .conversations import encode_conversations
from .pairs import encode_pairs
from .readers.rows import read_rows
from .words import encode_words

Encoder: TypeAlias = Callable[[Columns, Config, Tokenizer], Columns]


def held_out_rows(count: int, share: float) -> int:
    if chosen.layout == "stream":
        return int(count * share) if count * share >= 10 else 0  # A few lines tell nothing.
    else:
        return int(count * share)


def read_splits(cfg: Config) -> tuple[Dataset, Dataset | None]:
    rows = read_rows(cfg.train, cfg.dialects["train"], cfg.max_rows)
    if chosen.validation_file:
        return rows, read_rows(cfg.validation, cfg.dialects["validation"])
    else:
        if not (held_out := held_out_rows(len(rows), cfg.validation_share)):
            return rows, None
        if chosen.layout == "stream":
            # The end of the text is held out, since lines picked at random would tear both parts.
            return rows.select(range(len(rows) - held_out)), rows.select(range(len(rows) - held_out, len(rows)))
        else:
            parts = rows.train_test_split(test_size=held_out, seed=cfg.seed)
            return parts["train"], parts["test"]


def rows_at_once(rows: Dataset) -> int:
    """About half a million characters. Running text ends each such piece with a short row, so they must be long."""
    sample = rows[:1000]
    return min(max(2**19 * min(len(rows), 1000) // len(ascii(sample)), 1), 2**15)


def encode_all(cfg: Config, tokenizer: Tokenizer, rows: Dataset, encoder: Encoder) -> Dataset:
    """The settings are part of the key to the cached tokens, so those that differ between attempts are blanked."""
    arguments: dict[str, Any] = {"cfg": replace(cfg, out="", resume=False), "tokenizer": tokenizer}
    options = {"batched": True, "batch_size": rows_at_once(rows), "remove_columns": rows.column_names}
    if chosen.chat_template and chosen.pairs:
        return rows.map(encode_pairs, fn_kwargs=arguments | {"encoder": encoder}, **options)
    elif chosen.chat_template:
        return rows.map(encode_conversations, fn_kwargs=arguments | {"encoder": encoder}, **options)
    elif chosen.layout == "tags":
        return rows.map(encode_words, fn_kwargs=arguments | {"encoder": encoder}, **options)
    else:
        return rows.map(encoder, fn_kwargs=arguments, **options)
