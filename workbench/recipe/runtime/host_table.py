"""Leaving a frozen embedding table on the host, where it stays mapped from its file."""

from functools import partial

from torch import Tensor
from torch.nn.functional import embedding

from ..common import Model
from .token_rows import embed_with_changes


def separate_embedding(model: Model) -> Model | None:
    """A decoder's embedding layer, if it is a plain lookup and shares its table with no other layer."""
    if not model.can_generate() or model.config.is_encoder_decoder:
        return None
    try:
        layer = model.get_input_embeddings()
    except NotImplementedError:
        return None
    if type(layer).__name__ != "Embedding" or layer.max_norm:  # One with trained rows has another class of that name.
        return None
    uses = sum(weight is layer.weight for _, weight in model.named_parameters(remove_duplicate=False))
    return layer if uses == 1 else None


def look_up_on_host(layer: Model, input_ids: Tensor) -> Tensor:
    rows = embedding(input_ids.cpu(), layer.host_table).to(input_ids.device).to(layer.weight.dtype)
    return embed_with_changes(layer, rows, input_ids) if hasattr(layer, "row_changes") else rows


def leave_table_on_host(model: Model) -> None:
    """A weight with no rows is placed instead, since the model takes its device and its dtype from that."""
    if (layer := separate_embedding(model)) and not layer.weight.requires_grad:
        layer.host_table, layer.forward = layer.weight.data, partial(look_up_on_host, layer)
        layer.weight.data = layer.weight.data[:0]
