"""An encoder-decoder on text with no target column."""

from ...config import Config
from ...kinds import Columns, Tokenizer
from ..passages import passages


def encode(rows: Columns, cfg: Config, tokenizer: Tokenizer) -> Columns:
    """Prefix language modelling: the encoder reads the start of a passage, and the decoder writes the rest."""
    room, whole = cfg.max_length - 1, cfg.max_length + cfg.max_target_length - 2
    inputs, labels = [], []
    for ids in passages(rows, cfg, tokenizer, whole):
        ids = ids[:whole]
        middle = max(1, len(ids) * room // whole)
        inputs.append([*ids[:middle], tokenizer.eos_token_id])
        labels.append([*ids[middle:], tokenizer.eos_token_id])
    return {"input_ids": inputs, "labels": labels, "targets": list(map(len, labels))}
