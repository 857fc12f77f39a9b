"""Measures the CPU time and peak memory of validating and reading a table, by format and size. It needs Linux.

python benchmarks/data_scale.py [--rows 100000 1000000] [--formats csv jsonl json parquet]
"""

import argparse
import csv
import json
import multiprocessing
import os
import random
import tempfile
import threading
import time
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from itertools import islice, pairwise, product
from pathlib import Path
from typing import Any

import psutil

FORMATS = ["csv", "jsonl", "json", "parquet"]
WORDS = ["the", "film", "was", "rather", "slow,", "moving", "naïve", "and", "never", '"funny"', "plot", "actors"]


def make_rows(count: int) -> Iterator[dict[str, Any]]:
    generator = random.Random(0)
    for index in range(count):
        yield {"id": index, "text": " ".join(generator.choices(WORDS, k=20)), "label": generator.randrange(3)}


def write_file(path: Path, count: int) -> None:
    rows = make_rows(count)
    if path.suffix == ".parquet":
        import pyarrow
        import pyarrow.parquet

        schema = pyarrow.schema({"id": "int64", "text": "string", "label": "int64"})
        with pyarrow.parquet.ParquetWriter(path, schema) as writer:
            while batch := list(islice(rows, 100_000)):
                writer.write_table(pyarrow.Table.from_pylist(batch, schema))
        return
    with path.open("w", encoding="utf-8", newline="") as file:
        if path.suffix == ".csv":
            table = csv.DictWriter(file, ["id", "text", "label"])
            table.writeheader()
            table.writerows(rows)
        elif path.suffix == ".jsonl":
            file.writelines(json.dumps(row) + "\n" for row in rows)
        else:
            file.writelines(("," if row["id"] else "[") + json.dumps(row) for row in rows)
            file.write("]")


def own_memory() -> int:
    """Resident memory without memory-mapped files, which the system can reclaim at any time."""
    memory = psutil.Process().memory_info()
    return memory.rss - memory.shared


def measure(path: Path, count: int) -> str:
    """This runs in a new process, so that no cache or memory peak carries over from an earlier measurement."""
    from workbench.data.describe import describe
    from workbench.recipe.runtime.readers.rows import read_rows
    from workbench.spec import Spec

    samples = [own_memory()]

    def watch() -> None:
        while True:
            samples.append(own_memory())
            time.sleep(0.02)

    threading.Thread(target=watch, daemon=True).start()
    times = [time.process_time()]
    for _ in range(2):
        train = describe(Spec(train=path), "encoder").train
        times.append(time.process_time())
    for _ in range(2):
        assert len(read_rows(train.location, train.dialect)) == train.rows == count
        times.append(time.process_time())
    seconds = " | ".join(f"{end - start:.2f} s" for start, end in pairwise(times))
    return f"{seconds} | {(max(samples) - samples[0]) / 1e6:.0f} MB"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, nargs="+", default=[100_000, 1_000_000])
    parser.add_argument("--formats", nargs="+", default=FORMATS, choices=FORMATS)
    arguments = parser.parse_args()
    print("| Format | Rows | File | Validate | Validate, cached | Read | Read, cached | Added memory |")
    print("|---" * 8 + "|")
    for suffix, count in product(arguments.formats, arguments.rows):
        with tempfile.TemporaryDirectory() as folder:
            os.environ.update(HF_DATASETS_CACHE=folder, HF_DATASETS_DISABLE_PROGRESS_BARS="1")
            path = Path(folder, f"rows.{suffix}")
            write_file(path, count)
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
                figures = pool.submit(measure, path, count).result()
            print(f"| {suffix} | {count:,} | {path.stat().st_size / 1e6:.0f} MB | {figures} |", flush=True)


if __name__ == "__main__":
    main()
