"""Precision, recall and F1."""

from torch import Tensor


def precision_recall_f1(right: Tensor, predicted: Tensor, true: Tensor) -> list[float]:
    """From the counts of each class, averaged over the classes. As in scikit-learn, 0 / 0 is 0."""
    fractions = [(right, predicted), (right, true), (2 * right, predicted + true)]
    return [(part.double() / whole.clamp(min=1)).mean().item() for part, whole in fractions]
