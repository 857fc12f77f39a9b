"""Optional: a Lightning logger beside events.jsonl."""

import pkgutil
from typing import Any

from lightning.fabric import Fabric

from ..config import Config


def attach_logger(cfg: Config, fabric: Fabric) -> None:
    logger = pkgutil.resolve_name(cfg.logger)
    # Fabric's own loggers take a folder first; the others differ, and get theirs from the options.
    folder = {"root_dir": cfg.out} if logger.__module__.startswith("lightning.fabric") else {}
    fabric.loggers.append(logger(**folder | cfg.logger_options))


def track(fabric: Fabric, event: str, values: dict[str, Any]) -> None:
    if event in ("step", "eval"):
        split = values.get("split", "train")
        numbers = {f"{split}/{key}": value for key, value in values.items() if isinstance(value, float)}
        fabric.log_dict(numbers, step=values["step"])
    elif event == "end":
        for logger in fabric.loggers:
            logger.finalize("success")
