from peft import IA3Config, PeftConfig
from transformers.pytorch_utils import Conv1D

from ...config import Config
from ...kinds import Model


def adapter_config(cfg: Config, model: Model) -> PeftConfig:
    """peft knows each architecture's keys, values and feed-forward layers."""
    return IA3Config(fan_in_fan_out=any(isinstance(module, Conv1D) for module in model.modules()))
