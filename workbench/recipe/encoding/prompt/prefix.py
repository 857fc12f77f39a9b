from ...config import Config
from ...kinds import Columns


def fill_prompt(cfg: Config, rows: Columns) -> list[list[str]]:
    """The text columns, with the prompt before the first."""
    prefix = cfg.prompt + " " if cfg.prompt[-1:].strip() else cfg.prompt
    return [[prefix + text for text in rows[cfg.text[0]]], *(rows[name] for name in cfg.text[1:])]
