"""DDP in fp32."""

from lightning.fabric import Fabric
from torch import Tensor

from ...config import Config
from ...kinds import Batch, Model, Work
from ..engine import Engine
from ..optimizer import build_optimizer, group_weights
from .update import clip_and_update, total_norm


class Trainer(Engine):
    """DDP: every device holds the whole model, and they average their gradients."""

    def __init__(self, cfg: Config, fabric: Fabric, model: Model) -> None:
        super().__init__(cfg, fabric, model)
        self.module = fabric.setup_module(self.module)
        self.weights = dict(model.named_parameters())
        self.optimizer = build_optimizer(cfg, group_weights(cfg, model), self.weights)

    def accumulate(self, loss_of: Work, batch: Batch, last: bool) -> Tensor:
        with self.fabric.no_backward_sync(self.module, enabled=not last):
            loss = self.module(loss_of, batch)
            loss.backward()
        return loss.detach()

    def step(self) -> float:
        gradients = [weight.grad for weight in self.weights.values() if weight.grad is not None]
        return clip_and_update(self.cfg, self.optimizer, gradients, total_norm(gradients).item())

    def read(self, name: str, moment: str | None = None) -> Tensor:
        return self.optimizer.state[self.weights[name]][moment] if moment else self.weights[name].detach()


def write_weight(trainer: Trainer, name: str, value: Tensor, moment: str | None = None) -> None:
    trainer.read(name, moment).copy_(value)
