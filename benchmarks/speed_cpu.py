"""The exported script beside Hugging Face's Trainer on a CPU, with the workloads of speed.py shrunk.

    python benchmarks/speed_cpu.py --data FOLDER [--pair-tokenizer NAME]

A shared machine's speed drifts by more than the programs differ, so they take turns, one step each.
"""

import argparse
import multiprocessing
import os
import statistics
import tempfile
import time
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

from speed_workloads import PAIR_TOKENIZER, shrunk, workloads
from trials import Probe

from workbench import export

NAMES = ("gpt2-xl", "llama-1b", "mt5-xl", "mt5-xl-lora")
PEER_ROWS = (16, 8, 4)
STEPS, WARM_UP = 30, 3


def train_in_turns(turns: Connection, script: Path, peer_rows: int | None) -> None:
    """Times all that lies between two updates."""
    os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
    import script_probe
    import speed_peer
    from torch.optim.optimizer import register_optimizer_step_post_hook

    began = time.monotonic()

    def end_turn(*_: Any) -> None:
        nonlocal began
        turns.send(time.monotonic() - began)
        turns.recv()
        began = time.monotonic()

    register_optimizer_step_post_hook(end_turn)
    if peer_rows:
        speed_peer.train(script, peer_rows, STEPS + 1, {})
    else:
        script_probe.train(script, Probe(STEPS + 1))


def mean_steps(script: Path) -> list[float]:
    """Seconds: the script's, and then Trainer's at each of PEER_ROWS."""
    context = multiprocessing.get_context("spawn")
    runs: list[tuple[Any, Connection, list[float]]] = []
    try:
        for rows in (None, *PEER_ROWS):
            ours, theirs = context.Pipe()
            process = context.Process(target=train_in_turns, args=(theirs, script, rows))
            process.start()
            theirs.close()
            runs.append((process, ours, []))
        for _, turns, _ in runs:
            turns.recv()
        for _ in range(STEPS):
            for _, turns, seconds in runs:
                turns.send(None)
                seconds.append(turns.recv())
    finally:
        for process, _, _ in runs:
            process.kill()
    return [statistics.mean(seconds[WARM_UP:]) for _, _, seconds in runs]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--pair-tokenizer", default=PAIR_TOKENIZER)
    options = parser.parse_args()
    os.environ["CUDA_VISIBLE_DEVICES"] = ""
    known = workloads(options.data.resolve(), options.pair_tokenizer)
    print(
        "| Workload, shrunk | Our step, s | Trainer's best | At micro-batch size | Our speed ÷ its |\n"
        + "|---" * 5
        + "|"
    )
    for name in NAMES:
        with tempfile.TemporaryDirectory() as scratch:
            spec = shrunk(known[name].spec).replace(devices=1, max_steps=STEPS + 1)
            ours, *peers = mean_steps(export(spec, Path(scratch, "train.py")))
        best, rows = min(zip(peers, PEER_ROWS, strict=True))
        print(f"| `{name}` | {ours:.2f} | {best:.2f} | {rows} | {best / ours:.2f} |", flush=True)


if __name__ == "__main__":
    main()
