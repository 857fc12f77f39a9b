"""Optional: a head's outputs, by name."""

from typing import Any

from datasets import Dataset

from ..config import Config


def name_labels(cfg: Config, config: Any) -> None:
    config.id2label = dict(enumerate(cfg.labels))
    config.label2id = {label: index for index, label in enumerate(cfg.labels)}
    config.use_cache = False  # A decoder would otherwise keep keys and values for generating.
    config.problem_type = "single_label_classification" if len(cfg.labels) > 1 else "regression"


def require_target(cfg: Config, rows: Dataset) -> None:
    """Rows with no target pass for rows to predict on, and would train as zeros."""
    if cfg.target not in rows.column_names:
        raise ValueError(f"The column {cfg.target!r} is not read. Export the script anew to change its columns.")
