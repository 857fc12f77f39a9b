import re

from ...config import Config
from ...kinds import Columns


def fill_prompt(cfg: Config, rows: Columns) -> list[list[str]]:
    """Plain substitution in one sweep: other braces, in the prompt or in the data, stay as they are."""
    slots = re.compile("|".join(re.escape("{" + name + "}") for name in rows))

    def fill(index: int) -> str:
        return slots.sub(lambda slot: rows[slot[0][1:-1]][index], cfg.prompt)

    return [[fill(index) for index in range(len(next(iter(rows.values()))))]]
