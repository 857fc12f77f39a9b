"""Optional: a sane start for a token classifier's new head."""

from torch import nn

from ..kinds import Model


def calm_new_head(model: Model, new: set[str]) -> None:
    """T5 draws this head with a deviation of 1, which starts it sure of wrong answers."""
    if "classifier.weight" in new:
        nn.init.normal_(model.classifier.weight, std=0.02)
