"""Optional: the test sets, scored with the final model."""

import json
import math
from pathlib import Path

from ..config import Config
from ..devices.engine import Engine
from ..kinds import Tokenizer
from ..output.log import Log
from ..output.tables import beside_inputs, write_csv
from ..reading.rows import read_rows
from .scoring import assess


def score_tests(cfg: Config, engine: Engine, tokenizer: Tokenizer, log: Log) -> None:
    scores, folder = {}, Path(cfg.out, "predictions")
    for name, location in cfg.test.items():
        log("phase", message=f"Testing on {name}")
        with engine.fabric.rank_zero_first(local=True):
            rows = read_rows(location, cfg.dialects["test"][name])
        metrics, predictions = assess(cfg, engine, tokenizer, rows)
        log("eval", step=log.step, split=name, **metrics)
        scores[name] = {key: value if math.isfinite(value) else None for key, value in metrics.items()}
        if engine.fabric.is_global_zero:
            folder.mkdir(exist_ok=True)
            write_csv(folder / f"{name}.csv", beside_inputs(rows[:], predictions))
            Path(cfg.out, "test_metrics.json").write_text(json.dumps(scores, indent=2))
