"""Optional: layer-wise decay of the learning rate."""

from ..config import Config
from ..kinds import Model
from ..model.blocks import find_blocks


def slow_lower_layers(cfg: Config, model: Model, scales: dict[str, float]) -> None:
    """The head is at depth 0, the last block at 1, and the embeddings lie deepest."""
    blocks = list(find_blocks(model))
    deepest = between = len(blocks) + 1
    for name, _ in model.named_parameters():
        depth = next((len(blocks) - at for at, block in enumerate(blocks) if name.startswith(block + ".")), None)
        if depth is None:
            depth = deepest if "embed" in name else between
        else:
            between = depth - 1  # What follows a block, such as a final norm, goes with the layer above.
        if name in scales:
            scales[name] = cfg.lr_decay**depth
