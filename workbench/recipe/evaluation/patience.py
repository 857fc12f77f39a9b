"""Optional: early stopping."""

from ..config import Config
from .ranking import History, best_first


def out_of_patience(cfg: Config, history: History) -> str | None:
    since = [step for step in history if step > best_first(cfg, history)[0]]
    return f"{cfg.metric} has not improved in {len(since)} validations" if len(since) >= cfg.patience else None
