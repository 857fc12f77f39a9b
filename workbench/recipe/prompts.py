"""The text that the model reads of each row. It is part of the job, unless it goes through a chat template."""

import re

from .choices import chosen
from .common import Columns
from .job.config import Config


def input_texts(cfg: Config, rows: Columns) -> list[list[str]]:
    """What the model reads of each row: one list of texts, or two for a pair."""
    if chosen.prompt_template:
        # Each {column} is replaced in one sweep, so other braces, in the prompt or in the data, stay as they are.
        slots = re.compile("|".join(re.escape("{" + name + "}") for name in rows))

        def fill(index: int) -> str:
            return slots.sub(lambda slot: rows[slot[0][1:-1]][index], cfg.prompt)

        return [[fill(index) for index in range(len(next(iter(rows.values()))))]]
    else:
        prefix = cfg.prompt + " " if cfg.prompt[-1:].strip() else cfg.prompt
        return [[prefix + text for text in rows[cfg.text[0]]], *(rows[name] for name in cfg.text[1:])]
