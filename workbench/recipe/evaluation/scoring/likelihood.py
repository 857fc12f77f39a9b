from datasets import Dataset

from ...config import Config
from ...devices.batches import each_row
from ...devices.engine import Engine
from ...kinds import Columns, Tokenizer
from ...objective.task import row_losses
from ..examples import examples_of


def likelihood(cfg: Config, engine: Engine, tokenizer: Tokenizer, rows: Dataset) -> tuple[dict[str, float], Columns]:
    """The loss a token over all the examples, and each example's own."""
    examples = examples_of(engine, tokenizer, rows)
    losses, targets = each_row(cfg, engine, examples, row_losses).double(), list(examples["targets"])
    loss = losses.sum() / sum(targets)
    metrics = {"rows": len(examples), "loss": loss.item(), "perplexity": loss.exp().item()}
    return metrics, {"tokens": targets, "loss": (losses / losses.new_tensor(targets)).tolist()}
