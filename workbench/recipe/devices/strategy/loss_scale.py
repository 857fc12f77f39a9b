import math

from ...config import Config


class LossScale:
    """Lifts small gradients into fp16's range. torch's GradScaler races with gradients that are offloaded to a CPU."""

    def __init__(self, cfg: Config) -> None:
        self.adapts, self.good_steps = cfg.precision == "fp16", 0
        self.value = 2.0**16 if self.adapts else 1.0

    def update(self, norm: float) -> None:
        self.good_steps = self.good_steps + 1 if math.isfinite(norm) else 0
        if self.adapts and self.good_steps % 1000 == 0:
            self.value *= 2 if self.good_steps else 0.5
