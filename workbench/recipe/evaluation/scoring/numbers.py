import torch
from datasets import Dataset
from torchmetrics.functional import pearson_corrcoef, spearman_corrcoef

from ...config import Config
from ...devices.batches import each_row
from ...devices.engine import Engine
from ...kinds import Columns, Tokenizer
from ...objective.head import row_logits
from ..examples import examples_of


def assess(cfg: Config, engine: Engine, tokenizer: Tokenizer, rows: Dataset) -> tuple[dict[str, float], Columns]:
    """The metrics and the predictions."""
    examples = examples_of(engine, tokenizer, rows)
    guesses = each_row(cfg, engine, examples, row_logits)[:, 0].double()
    metrics: dict[str, float] = {"rows": len(rows)}
    if cfg.target in rows.column_names:
        truth = torch.tensor(examples[:]["labels"], dtype=torch.float64)
        loss = ((guesses - truth) ** 2).mean().item()
        metrics |= {"loss": loss, "rmse": loss**0.5, "pearson": pearson_corrcoef(guesses, truth).item()}
        metrics["spearman"] = spearman_corrcoef(guesses, truth).item()
    return metrics, {"prediction": guesses.tolist()}
