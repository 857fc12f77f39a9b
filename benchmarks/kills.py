"""Kills a run at random moments, resumes it each time, and compares its weights with an unbroken run's.

python benchmarks/kills.py [--kills 20] [--set strategy=zero3 ...]
"""

import argparse
import contextlib
import json
import multiprocessing
import os
import random
import tempfile
import time
from multiprocessing.process import BaseProcess
from pathlib import Path
from typing import Any

import psutil
from safetensors.torch import load_file

from workbench import Spec, export
from workbench.spec import with_settings

# Dropout is on, and a checkpoint follows every step, so that many kills land in a save.
JOB = Spec(
    model="gpt2", init="random", tokenizer="bytes", max_length=16, max_rows=400, batch_size=4, max_steps=80,
    model_overrides={"n_layer": 2, "n_embd": 128, "n_head": 4, "vocab_size": 384}, learning_rate=1e-3, eval_every=10,
    keep_best=2, average="uniform_soup", checkpoint_every=1, strategy="fsdp", devices=2, precision="fp32",
    compile=False,
)  # fmt: skip


def torchrun(script: Path, out: Path, ranks: int) -> None:
    from torch.distributed.run import main

    with out.with_suffix(".log").open("a") as log:
        for stream in (1, 2):
            os.dup2(log.fileno(), stream)
    options = ["--standalone", "--local-addr=127.0.0.1", f"--nproc-per-node={ranks}", "--start-method=fork"]
    main([*options, "--run-path", str(script), "--out", str(out), "--resume"])


def start(script: Path, out: Path, ranks: int) -> BaseProcess:
    """Forked from a server that has done the imports, which would otherwise take most of the time."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(
        ["torch.distributed.run", "lightning.fabric", "datasets", "transformers.models.gpt2.modeling_gpt2"]
    )
    process = context.Process(target=torchrun, args=(script, out, ranks))
    process.start()
    return process


def events(out: Path, kind: str) -> list[dict[str, Any]]:
    found = []
    with contextlib.suppress(FileNotFoundError):
        for line in (out / "events.jsonl").read_text().splitlines():
            with contextlib.suppress(ValueError):  # A kill may cut a line short.
                found.append(json.loads(line))
    return [event for event in found if event["event"] == kind]


def finish(script: Path, out: Path, ranks: int) -> dict[str, Any]:
    process = start(script, out, ranks)
    process.join()
    if process.exitcode:
        raise SystemExit(out.with_suffix(".log").read_text()[-3000:])
    return load_file(next((out / "model").glob("*.safetensors")))


def kill_once(script: Path, out: Path, ranks: int, delay: float) -> None:
    """`delay` counts from the start of training, since a kill during the imports would show nothing."""
    starts = len(events(out, "start"))
    agent = psutil.Process(start(script, out, ranks).pid)
    while len(events(out, "start")) == starts:
        if not agent.is_running():
            raise SystemExit("The run ended before its kill.\n" + out.with_suffix(".log").read_text()[-3000:])
        time.sleep(0.05)
    time.sleep(delay)
    processes = [*agent.children(recursive=True), agent]
    for process in processes:
        with contextlib.suppress(psutil.NoSuchProcess):
            process.kill()
    psutil.wait_procs(processes, timeout=2)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=20)
    parser.add_argument("--set", action="append", default=[])
    arguments, pick = parser.parse_args(), random.Random(0)
    os.environ["OMP_NUM_THREADS"] = "1"
    spec = with_settings(JOB, arguments.set)
    ranks = len(spec.devices) if isinstance(spec.devices, list) else int(spec.devices)
    with tempfile.TemporaryDirectory() as folder:
        script, unbroken, out = export(spec, Path(folder, "train.py")), Path(folder, "unbroken"), Path(folder, "killed")
        expected, in_saves = finish(script, unbroken, ranks), 0
        times = [step["time"] for step in events(unbroken, "step")]
        for _ in range(arguments.kills):
            kill_once(script, out, ranks, pick.uniform(0, (times[-1] - times[0]) / arguments.kills))
            in_saves += "Saving a checkpoint" in (out / "events.jsonl").read_text().splitlines()[-1]
            print(f"Killed; checkpoints/ holds {sorted(path.name for path in out.glob('checkpoints/*'))}", flush=True)
        weights = finish(script, out, ranks)
        difference = max((weights[name] - expected[name]).abs().max().item() for name in expected)
        size = sum(part.stat().st_size for part in out.glob(f"checkpoints/step-{spec.max_steps}/part-*"))
        print(f"{size / events(out, 'start')[0]['trainable_parameters']:.2f} bytes a trained parameter.")
        print(f"{arguments.kills} kills, {in_saves} of them during a save.")
        print(f"Resumed from steps {[event['step'] for event in events(out, 'start')[1:]]}.")
        print(f"Largest difference from the unbroken run's weights: {difference:g}")
    raise SystemExit(difference > 1e-4)


if __name__ == "__main__":
    main()
