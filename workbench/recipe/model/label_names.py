"""Optional: a head's outputs, by name."""

from typing import Any

from ..config import Config


def name_labels(cfg: Config, config: Any) -> None:
    config.id2label = dict(enumerate(cfg.labels))
    config.label2id = {label: index for index, label in enumerate(cfg.labels)}
    config.use_cache = False  # A decoder would otherwise keep keys and values for generating.
    config.problem_type = "single_label_classification" if len(cfg.labels) > 1 else "regression"
