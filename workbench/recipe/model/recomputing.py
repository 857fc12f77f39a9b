"""Optional: activation checkpointing."""

from ..kinds import Model


def checkpoint_activations(model: Model) -> None:
    """The reentrant kind would silently drop the gradients of adapters above frozen embeddings."""
    model.gradient_checkpointing_enable(gradient_checkpointing_kwargs={"use_reentrant": False})
