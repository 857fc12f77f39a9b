"""The exported script beside Hugging Face's Trainer: the same device, model, rows, dropout and batch.

    python benchmarks/speed.py --data FOLDER [WORKLOAD ...] [--small]

FOLDER holds tinyshakespeare/input.txt and pawsx/dev-en.tsv. Every run starts with an empty compile cache, and draws its
random weights on the device. The liger peer needs liger-kernel.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from speed_trace import time_by_kind
from speed_workloads import PAIR_TOKENIZER, Workload, shrunk, workloads

from workbench import Spec, export
from workbench.spec import with_settings

COLUMNS = ("Workload", "Trainer", "Micro-batch size", "Tokens/s", "Ours ÷ this", "Peak GiB", "First step, s")
Step = dict[str, float]


class Runner:
    """A process that imports its libraries at once, and takes the device only when it is given its job."""

    def __init__(self, program: str, scratch: Path) -> None:
        self.folder = Path(tempfile.mkdtemp(dir=scratch))
        caches = {name: str(self.folder / name) for name in ("TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR")}
        command = [sys.executable, str(Path(__file__).with_name(program))]
        with (self.folder / "log").open("w") as log:
            self.process = subprocess.Popen(
                command, stdin=subprocess.PIPE, stdout=log, stderr=log, env=os.environ | caches, text=True
            )

    def run(self, **job: Any) -> list[dict[str, Any]]:
        self.process.communicate(json.dumps(job | {"out": self.folder}, default=str))
        if self.process.returncode:
            print((self.folder / "log").read_text()[-2500:], file=sys.stderr)
        events = self.folder / "events.jsonl"
        return list(map(json.loads, events.read_text().splitlines())) if events.exists() else []


@dataclass(frozen=True)
class Result:
    trainer: str
    rows: int
    steps: list[Step]
    speed: float

    def line(self, workload: str, ours: "Result") -> str:
        peak, first = max(step["memory"] for step in self.steps[1:]) / 2**30, self.steps[0]["seconds"]
        figures = f"{self.speed:,.0f} | {ours.speed / self.speed:.2f} | {peak:.1f} | {first:.0f}"
        return f"| {workload} | {self.trainer} | {self.rows} | {figures} |"


def run_ours(runner: Runner, script: Path, work: Workload, traces: Path | None) -> Result | None:
    """The speed is over the whole time after warming up: logging and slow steps are in it."""
    events = runner.run(script=script, steps=work.steps, trace=bool(traces))
    steps = [event | {"memory": max(event["memory"])} for event in events if event["event"] == "step"][: work.steps]
    if len(steps) < work.steps:
        return None
    counted, seconds = steps[work.warm_up :], steps[-1]["time"] - steps[work.warm_up - 1]["time"]
    keys = [key for key in counted[0] if key in ("padding", "utilization") or key.endswith("seconds")]
    notes = {key: statistics.median(step[key] or 0 for step in counted) for key in keys} | {
        "tflops": sum(step["tflops"] * step["seconds"] for step in counted) / seconds,
        "peak_bytes": max(step["memory"] for step in counted),
        "slowest_step": max(step["seconds"] for step in counted),
        "share_between_steps": 1 - sum(step["seconds"] for step in counted) / seconds,
    }
    for file in runner.folder.glob("traces/*") if traces else []:
        notes |= time_by_kind(file)
        Path(traces or "", f"{script.parent.name}.json.gz").write_bytes(file.read_bytes())
    told = [event["message"] for event in events if event["event"] == "note"]
    print(*told, json.dumps({key: round(value, 4) for key, value in notes.items()}), file=sys.stderr)
    accumulation_steps = next(event["passes"] for event in events if event["event"] == "start")
    speed = sum(step["tokens_per_second"] * step["seconds"] for step in counted) / seconds
    return Result("workbench", work.spec.batch_size // accumulation_steps, steps, speed)


def run_peer(runner: Runner, script: Path, work: Workload, variant: str, options: argparse.Namespace) -> list[Result]:
    """The speed is the median step's, which forgives a peer for compiling again."""
    sizes, results = options.peer_rows or work.peers[variant], []
    job = {"variant": variant, "sizes": sizes, "steps": work.steps, "deepspeed": options.deepspeed_config}
    for trial in runner.run(script=script, **job):
        if steps := trial["steps"]:
            speed = statistics.median(step["tokens"] / step["seconds"] for step in steps[work.warm_up :])
            results.append(Result(f"Trainer, {variant}", trial["rows"], steps, speed))
        else:
            print(f"Trainer, {variant} runs out of memory at {trial['rows']} rows.", file=sys.stderr)
    return results


def export_both(spec: Spec, folder: Path, with_peers: bool) -> Path:
    """The peers take their model and their rows from a script with no tuning in it."""
    if with_peers:
        export(spec.replace(compile=False, strategy="ddp", offload="none"), folder / "plain.py")
    return export(spec, folder / "train.py")


def compare(chosen: dict[str, Workload], options: argparse.Namespace, scratch: Path) -> None:
    runners = {
        (name, variant): Runner("speed_peer.py" if variant else "speed_script.py", scratch)
        for name, work in chosen.items()
        for variant in ("", *work.peers)
    }
    with ThreadPoolExecutor(1) as pool:
        scripts = pool.map(
            lambda name: export_both(chosen[name].spec, scratch / name, bool(chosen[name].peers)), chosen
        )
        for (name, work), script in zip(chosen.items(), scripts, strict=True):
            if not (ours := run_ours(runners[name, ""], script, work, options.traces)):
                continue
            print(ours.line(name, ours), flush=True)
            for variant in work.peers:
                for result in run_peer(runners[name, variant], script.with_name("plain.py"), work, variant, options):
                    print(result.line(name, ours), flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("workloads", nargs="*")
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--small", action="store_true", help="shrink each workload, to try this command on a CPU")
    parser.add_argument("--peers", nargs="*", help="only these variants of Trainer")
    parser.add_argument("--peer-rows", nargs="+", type=int, help="these micro-batches, in place of each peer's own")
    parser.add_argument("--pair-tokenizer", default=PAIR_TOKENIZER)
    parser.add_argument("--deepspeed-config", type=Path, help="for the deepspeed peer, which is left out without it")
    parser.add_argument("--traces", type=Path, help="a folder for a trace of two further steps of the script")
    parser.add_argument("--set", action="append", default=[], metavar="KEY=VALUE", help="a key of every workload")
    options = parser.parse_args()
    known, chosen = workloads(options.data.resolve(), options.pair_tokenizer), {}
    if unknown := set(options.workloads) - known.keys():
        parser.error(f"There is no workload {', '.join(unknown)}. There are {', '.join(known)}.")
    for name in options.workloads or known:
        work = known[name]
        spec = with_settings(shrunk(work.spec) if options.small else work.spec, options.set)
        peers = {
            variant: sizes
            for variant, sizes in work.peers.items()
            if (options.peers is None or variant in options.peers)
            and (variant != "deepspeed" or options.deepspeed_config)
        }
        chosen[name] = Workload(
            spec.replace(devices=1), peers, *((12, 3) if options.small else (work.steps, work.warm_up))
        )
    print("|", " | ".join(COLUMNS), "|\n" + "|---" * len(COLUMNS) + "|")
    with tempfile.TemporaryDirectory() as scratch:
        compare(chosen, options, Path(scratch))


if __name__ == "__main__":
    main()
