import torch
from datasets import Dataset
from torch.nn.functional import cross_entropy
from torchmetrics.functional.classification import multiclass_auroc, multiclass_f1_score

from ...config import Config
from ...devices.batches import each_row
from ...devices.engine import Engine
from ...kinds import Columns, Tokenizer
from ...objective.head import row_logits
from ..examples import examples_of


def assess(cfg: Config, engine: Engine, tokenizer: Tokenizer, rows: Dataset) -> tuple[dict[str, float], Columns]:
    """The metrics and the predictions. F1 and ROC-AUC are means over the classes."""
    examples = examples_of(engine, tokenizer, rows)
    logits, labels = each_row(cfg, engine, examples, row_logits), torch.tensor(examples[:]["labels"])
    chances, metrics = logits.softmax(1), dict[str, float](rows=len(rows))
    if cfg.target in rows.column_names:
        areas = multiclass_auroc(chances.nan_to_num(), labels, len(cfg.labels), average="none")[labels.unique()]
        metrics |= {
            "loss": cross_entropy(logits, labels).item(),
            "accuracy": (logits.argmax(1) == labels).double().mean().item(),
            "f1": multiclass_f1_score(logits.argmax(1), labels, len(cfg.labels), average="macro").item(),
            "roc_auc": areas.mean().item() if len(areas) > 1 else torch.nan,
        }
    names = [cfg.labels[index] for index in logits.argmax(1).tolist()]
    return metrics, {"prediction": names, "probability": chances.amax(1).tolist()}
