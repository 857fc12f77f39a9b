import sacrebleu
from datasets import Dataset

from ...config import Config
from ...devices.engine import Engine
from ...encoding.examples import reference_answers
from ...kinds import Columns, Tokenizer
from ..generating import generate_answers
from .likelihood import likelihood


def assess(cfg: Config, engine: Engine, tokenizer: Tokenizer, rows: Dataset) -> tuple[dict[str, float], Columns]:
    """The metrics and the generated answers."""
    answers = generate_answers(cfg, engine, tokenizer, rows)
    metrics: dict[str, float] = {"rows": len(rows)}
    if references := reference_answers(cfg, rows[:]):
        metrics |= likelihood(cfg, engine, tokenizer, rows)[0]
        metrics["bleu"] = sacrebleu.corpus_bleu(answers, [references]).score
        metrics["chrf"] = sacrebleu.corpus_chrf(answers, [references]).score
    return metrics, {"prediction": answers}
