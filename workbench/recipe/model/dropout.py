"""Optional: one dropout rate for the whole model."""

import re
from typing import Any

from ..config import Config


def set_dropout(cfg: Config, config: Any) -> None:
    for name, value in config.to_dict().items():
        if re.search("dropout|pdrop", name) and not isinstance(value, bool | str | list):
            setattr(config, name, cfg.dropout)
