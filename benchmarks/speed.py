"""The exported script beside Hugging Face's Trainer: the same device, model, rows, dropout and batch.

    python benchmarks/speed.py --data FOLDER [WORKLOAD ...] [--small]

FOLDER holds tinyshakespeare/input.txt and pawsx/dev-en.tsv. Every run starts with an empty compile cache. Each peer
is tried at halving micro-batches until it gets slower. The liger peer needs liger-kernel.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

from speed_workloads import PAIR_TOKENIZER, shrunk, workloads

from workbench import Spec, export, launch, plan
from workbench.spec import with_settings

WARM_UP = 3  # Steps that are not counted, since they may compile.
TORCHRUN = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]


@dataclass(frozen=True)
class Result:
    trainer: str
    rows: int
    steps: list[dict[str, float]]

    @property
    def speed(self) -> float:
        return statistics.median(step["tokens"] / step["seconds"] for step in self.steps[WARM_UP:])

    def line(self, workload: str, ours: "Result") -> str:
        peak, first = max(step["memory"] for step in self.steps[WARM_UP:]) / 2**30, self.steps[0]["seconds"]
        figures = f"{self.speed:,.0f} | {ours.speed / self.speed:.2f} | {peak:.1f} | {first:.0f}"
        return f"| {workload} | {self.trainer} | {self.rows} | {figures} |"


def cold_start(scratch: Path) -> Path:
    folder = Path(tempfile.mkdtemp(dir=scratch))
    os.environ.update(TORCHINDUCTOR_CACHE_DIR=str(folder / "inductor"), TRITON_CACHE_DIR=str(folder / "triton"))
    return folder


def run_ours(spec: Spec, steps: int, scratch: Path) -> Result:
    """It is killed after its steps, since saving a large model takes longer than they do."""
    spec = spec.replace(max_steps=steps + 1000)
    run = launch(spec, out=cold_start(scratch) / "run")
    try:
        while (run.folder / "output.log").read_text(errors="replace").count("step=") <= steps:
            if run.status not in ("queued", "running"):
                raise SystemExit(repr(run))
            time.sleep(1)
    finally:
        run.stop(force=True)
    table = run.metrics.head(steps)
    spent = table[WARM_UP:].filter(regex="tflops|padding|utilization|_seconds").median(numeric_only=True)
    print(spent.round(4).to_json(), file=sys.stderr)
    # From one step's end to the next, as for the peers, so that the logging between them is counted.
    seconds, tokens = table.time.diff().fillna(table.seconds), table.tokens_per_second * table.seconds
    table = table.assign(seconds=seconds, tokens=tokens, memory=table.memory.map(max))
    return Result("workbench", int(plan(spec).spec.micro_batch_size), table.to_dict("records"))


def run_peer(spec: Spec, variant: str, rows: int, options: argparse.Namespace, scratch: Path) -> Result | None:
    plain = spec.replace(compile=False, strategy="ddp", offload="none", must_fit=False)
    script = export(plain, cold_start(scratch) / "train.py")
    command = [*(TORCHRUN if variant == "deepspeed" else [sys.executable]), Path(__file__).with_name("speed_peer.py")]
    command += [script, variant, rows, options.steps, *filter(None, [options.deepspeed_config])]
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, check=False)
    if not done.returncode:
        return Result(f"Trainer, {variant}", rows, json.loads(done.stdout.splitlines()[-1]))
    if "out of memory" not in done.stderr:
        raise RuntimeError(done.stderr[-2000:])
    return None


def best_of_peer(spec: Spec, variant: str, first: int, options: argparse.Namespace, scratch: Path) -> Result | None:
    best = None
    for rows in options.peer_rows or [first >> halvings for halvings in range(first.bit_length())]:
        result = run_peer(spec, variant, rows, options, scratch)
        print(f"{variant} at {rows}: {f'{result.speed:,.0f}' if result else 'out of memory'}", file=sys.stderr)
        if best and result and result.speed < best.speed:
            break
        best = result or best
    return best


def compare(name: str, spec: Spec, peers: list[str], options: argparse.Namespace, scratch: Path) -> None:
    ours = run_ours(spec, options.steps, scratch)
    print(ours.line(name, ours), flush=True)
    for variant in peers:
        try:
            best = best_of_peer(spec, variant, min(2 * ours.rows, spec.batch_size), options, scratch)
            print(best.line(name, ours) if best else f"| {name} | Trainer, {variant} | does not fit |", flush=True)
        except RuntimeError as error:
            print(f"{name}: Trainer, {variant} failed.\n{error}", file=sys.stderr)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("workloads", nargs="*")
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--small", action="store_true", help="shrink each workload for a CPU")
    parser.add_argument("--steps", type=int, default=10, help=f"of which the first {WARM_UP} are not counted")
    parser.add_argument("--peers", nargs="*", help="only these variants of Trainer")
    parser.add_argument("--peer-rows", nargs="+", type=int, help="only these micro-batches, largest first")
    parser.add_argument("--pair-tokenizer", default=PAIR_TOKENIZER)
    parser.add_argument("--deepspeed-config", type=Path, help="for the deepspeed peer, which is left out without it")
    parser.add_argument(
        "--set", action="append", default=[], metavar="KEY=VALUE", help="change a key of every workload"
    )
    options = parser.parse_args()
    known = workloads(options.data.resolve(), options.pair_tokenizer)
    if unknown := set(options.workloads) - known.keys():
        parser.error(f"There is no workload {', '.join(unknown)}. There are {', '.join(known)}.")
    print(
        "| Workload | Trainer | Rows a pass | Tokens/s | Ours ÷ this | Peak GiB | First step, s |\n" + "|---" * 7 + "|"
    )
    for name in options.workloads or known:
        spec = with_settings(shrunk(known[name].spec) if options.small else known[name].spec, options.set)
        peers = [peer for peer in known[name].peers if options.peers is None or peer in options.peers]
        with tempfile.TemporaryDirectory() as scratch:
            usable = [peer for peer in peers if peer != "deepspeed" or options.deepspeed_config]
            compare(name, spec.replace(devices=1), usable, options, Path(scratch))


if __name__ == "__main__":
    main()
