"""Measures the CPU time and peak memory of the check of every row, by the kind of row and the size. It needs Linux.

python benchmarks/row_check.py [--rows 10000 100000]
"""

import argparse
import json
import multiprocessing
import random
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from itertools import product
from pathlib import Path

from data_scale import WORDS, make_rows, own_memory

MODELS = {
    "labelled texts": "distilbert/distilbert-base-uncased",
    "conversations": "HuggingFaceTB/SmolLM2-135M-Instruct",
}


def write_rows(path: Path, kind: str, count: int) -> None:
    generator = random.Random(0)
    with path.open("w", encoding="utf-8") as file:
        for row in make_rows(count):
            turns = {"user": row["text"], "assistant": " ".join(generator.choices(WORDS, k=60))}
            messages = [{"role": role, "content": content} for role, content in turns.items()]
            file.write(json.dumps({"messages": messages} if kind == "conversations" else row) + "\n")


def measure(path: Path, model: str) -> str:
    """This runs in a new process, so that no memory peak carries over from an earlier measurement."""
    from workbench.planning.probe.inspection import inspect
    from workbench.planning.rows.check import Check

    found = inspect(json.dumps({"model": model, "train": str(path)}))
    assert found.job and found.model, found.problems
    check, before, began = Check(found.job, found.model), own_memory(), time.process_time()
    peak = before
    while not check.facts().is_done:
        check.advance(0.4)
        peak = max(peak, own_memory())
    return f"{time.process_time() - began:.0f} s | {(peak - before) / 1e6:.0f} MB"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, nargs="+", default=[10_000, 100_000])
    print("| Rows of | Rows | File | Check | Added memory |\n" + "|---" * 5 + "|")
    for kind, count in product(MODELS, parser.parse_args().rows):
        with tempfile.TemporaryDirectory() as folder:
            write_rows(path := Path(folder, "rows.jsonl"), kind, count)
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
                figures = pool.submit(measure, path, MODELS[kind]).result()
            print(f"| {kind} | {count:,} | {path.stat().st_size / 1e6:.0f} MB | {figures} |", flush=True)


if __name__ == "__main__":
    main()
