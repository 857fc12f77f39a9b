"""Validations, from the best down."""

import math

from ..config import Config

History = dict[int, dict[str, float]]


def merit(cfg: Config, metrics: dict[str, float]) -> float:
    """The chosen metric, signed so that more is better."""
    value = -metrics[cfg.metric] if cfg.metric in ("loss", "rmse", "perplexity") else metrics[cfg.metric]
    return -math.inf if math.isnan(value) else value


def best_first(cfg: Config, history: History) -> list[int]:
    return sorted(history, key=lambda step: -merit(cfg, history[step]))
