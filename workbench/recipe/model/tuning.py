"""Optional: only some weights train."""

import re

from ..config import Config
from ..kinds import DTYPES, HEAD, Model
from .adapting import add_adapter
from .biases import find_biases
from .norms import find_norms


def remember_new_weights(model: Model, new: set[str]) -> None:
    model.new_weights = new


def choose_trained(cfg: Config, model: Model) -> None:
    """Freeze the rest. The head always trains, as does any other weight that the checkpoint lacked."""
    new = getattr(model, "new_weights", ())
    trained = [weight for name, weight in model.named_parameters() if name in new or re.search(HEAD, name)]
    trained += find_biases(model)
    trained += find_norms(model)
    model.requires_grad_(False)
    add_adapter(cfg, model)
    for weight in trained:
        weight.requires_grad_(True)
    for weight in model.parameters():
        if weight.is_floating_point() and not weight.requires_grad:  # In fp32 the base might not fit the device.
            weight.data = weight.data.to(DTYPES[cfg.precision])
