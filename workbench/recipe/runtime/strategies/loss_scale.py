"""Loss scaling for fp16."""

import math

from ...job.config import Config


class LossScale:
    """Lifts small gradients into fp16's range. torch's GradScaler races with gradients that are offloaded to a CPU."""

    def __init__(self, cfg: Config) -> None:
        self.adapts = cfg.precision == "fp16"
        # These are DeepSpeed's names, so that a checkpoint treats its scaler and this one alike.
        self.cur_scale, self.cur_iter, self.last_overflow_iter = 2.0**16 if self.adapts else 1.0, 0, -1

    def update(self, norm: float) -> None:
        if not math.isfinite(norm):
            self.last_overflow_iter = self.cur_iter
        if self.adapts and (self.cur_iter - self.last_overflow_iter) % 1000 == 0:
            self.cur_scale *= 2 if math.isfinite(norm) else 0.5
        self.cur_iter += 1
