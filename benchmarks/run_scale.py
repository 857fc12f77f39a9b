"""The cost of opening and following a long run, and of listing many. With --sweep, a grid of 32 real runs instead.

python benchmarks/run_scale.py [--steps 1000000] [--runs 1000]
python benchmarks/run_scale.py --sweep FOLDER

FOLDER holds PAWS-X as dev-en.tsv, dev-de.tsv, dev-fr.tsv and dev-ja.tsv.
"""

import argparse
import json
import os
import random
import resource
import socket
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from workbench import Run, Spec, list_runs, sweep
from workbench.runs.store.record import Record
from workbench.ui.feed import Feed
from workbench.ui.run_table import RunList, table_view


def event_lines(first: int, last: int) -> Iterator[str]:
    """Events as a script on two GPUs writes them, with a validation every 500 steps."""
    noise = random.Random(first).random
    for step in range(first, last + 1):
        now = {"time": 1.8e9 + step + noise(), "step": step, "loss": 3 / step**0.2 + noise()}
        speed = {"tokens_per_second": 4e4 + noise(), "tflops": 400 + noise(), "mfu": 0.4 + noise() / 100}
        rest = {"memory": [45 * 2**30 + step % 7, 44 * 2**30], "seconds": noise()}
        yield json.dumps({"event": "step", **now, "grad_norm": noise(), "learning_rate": noise(), **speed, **rest})
        if step % 500 == 0:
            yield json.dumps({"event": "phase", "time": now["time"], "message": "Validating"})
            yield json.dumps({"event": "eval", **now, "split": "validation", "rows": 872, "accuracy": noise()})


def append(folder: Path, lines: Any) -> None:
    with (folder / "events.jsonl").open("a") as file:
        file.writelines(line + "\n" for line in lines)


def make_run(folder: Path, steps: int, seed: int = 0) -> Path:
    folder.mkdir(parents=True)
    settings = {"train": "rows.csv", "seed": seed, "learning_rate": 10.0 ** -(seed % 5), "batch_size": 32}
    supervisor = {"pid": os.getpid(), "started": 0.0}
    Record(1.8e9 + seed, folder=str(folder), settings=settings, host=socket.gethostname(), supervisor=supervisor).write(
        folder
    )
    append(folder, [json.dumps({"event": "start", "step": 0, "total_steps": steps})])
    append(folder, event_lines(1, steps))
    return folder


def cost(work: Callable[[], object], repeats: int = 5, prepare: Callable[[], object] = lambda: None) -> str:
    """The median wall-clock time and the median CPU time."""
    clock, cpu = [], []
    for _ in range(repeats):
        prepare()
        began, used = time.perf_counter(), cpu_seconds()
        work()
        clock.append(time.perf_counter() - began)
        cpu.append(cpu_seconds() - used)
    return " | ".join(f"{statistics.median(seconds) * 1000:,.0f} ms" for seconds in (clock, cpu))


def cpu_seconds() -> float:
    return time.process_time() + sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])


def show(feed: Feed) -> str:
    """All that the kernel does for one frame of the monitor."""
    return json.dumps([feed.update().view(), feed.plots()])


def measure_run(folder: Path, steps: int) -> None:
    make_run(folder, steps)
    size = (folder / "events.jsonl").stat().st_size
    print(f"| Open a run of {steps:,} steps ({size / 1e6:.0f} MB) | {cost(lambda: show(Feed(folder)))} |")
    feed, coming = Feed(folder).update(), iter(range(steps + 1, 2**31, 5))
    update = cost(lambda: show(feed), 50, lambda: append(folder, event_lines(step := next(coming), step + 4)))
    print(f"| One update of it, with 5 new steps | {update} |")
    print(f"| Its `run.metrics`, which reads every step | {cost(lambda: Run(folder).metrics, 1)} |", flush=True)


def measure_list(root: Path, count: int) -> None:
    os.environ["WORKBENCH_RUNS"] = str(root)
    for number in range(count):
        folder = make_run(root / f"run-{number}", 500, number)
        append(folder, [json.dumps({"event": "end", "step": 500, "status": "finished"})])
        (folder / "processes.json").write_text('{"ended": 1}')
    print(f"| `list_runs()` of {count:,} runs | {cost(list_runs)} |")
    print(f"| The Runs tab's table of them | {cost(lambda: json.dumps(table_view(RunList().read(), '')))} |")
    command = [sys.executable, "-m", "workbench", "ls"]
    print(f"| `workbench ls`, with Python's start | {cost(lambda: subprocess.check_output(command))} |")


def run_sweep(data: Path) -> None:
    import pandas

    def first_rows(language: str, count: int) -> "pandas.DataFrame":
        lines = (data / f"dev-{language}.tsv").read_text(encoding="utf-8").splitlines()[:count]
        return pandas.DataFrame([line.split("\t") for line in lines], columns=["first", "second", "label"])

    spec = Spec(
        model="mt5", init="random", tokenizer="bytes", task="classification", strategy="fsdp", devices=1,
        model_overrides={"d_model": 32, "d_kv": 8, "d_ff": 64, "num_layers": 2, "num_heads": 4, "vocab_size": 384},
        train=first_rows("en", 400), test={language: first_rows(language, 50) for language in ("de", "fr", "ja")},
        text=["first", "second"], target="label", max_length=64, batch_size=8, max_steps=10,
    )  # fmt: skip
    grid: dict[str, list[Any]] = {
        "tuning": ["lora_norm", "lora_bias", "bit_fit", "norm_fit"],
        "lr_decay": [0.9, 1.0],
        "pooling": ["mean", "cls"],
        "prompt": ["", "paraphrase:"],
    }
    began = time.monotonic()
    runs = sweep(spec, grid)
    print(f"{runs} after {time.monotonic() - began:.0f} s", flush=True)
    print(f"{runs.wait()} after {time.monotonic() - began:.0f} s")
    print(runs.table.filter(regex=f"^(run|status|{'|'.join(grid)}|loss|.* accuracy)$").to_string(index=False))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--steps", type=int, default=1_000_000)
    parser.add_argument("--runs", type=int, default=1000)
    parser.add_argument("--sweep", type=Path, metavar="FOLDER")
    options = parser.parse_args()
    if options.sweep:
        run_sweep(options.sweep)
        return
    print("| Operation | Wall-clock time | CPU time |\n|---|---|---|")
    with tempfile.TemporaryDirectory() as name:
        home = Path(name).resolve()
        measure_run(home / "short", 2000)
        measure_run(home / "long", options.steps)
        measure_list(home / "runs", options.runs)


if __name__ == "__main__":
    main()
