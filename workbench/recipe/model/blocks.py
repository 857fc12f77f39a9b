"""The layers that a transformer repeats."""

import re

from torch import nn

from ..kinds import Model


def find_blocks(model: Model) -> dict[str, nn.Module]:
    """The repeated layers: the members of the outermost numbered lists."""
    return {name: module for name, module in model.named_modules() if re.fullmatch(r"((?!\d)\w+\.)+\d+", name)}
