from datasets import Dataset

from ...config import Config
from ...devices.engine import Engine
from ...kinds import Columns, Tokenizer
from ..generating import generate_answers


def assess(cfg: Config, engine: Engine, tokenizer: Tokenizer, rows: Dataset) -> tuple[dict[str, float], Columns]:
    return {"rows": len(rows)}, {"prediction": generate_answers(cfg, engine, tokenizer, rows)}
