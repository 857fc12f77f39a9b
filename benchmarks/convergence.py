"""The script's loss beside a plain loop's, with fp32 weights under bf16 autocast, on the same rows of real text.

    python benchmarks/convergence.py --data FOLDER [--small] [--set KEY=VALUE ...]

FOLDER holds tinyshakespeare/input.txt. The model is GPT-2 (124 M) from scratch, without dropout, at 32 rows of 256
bytes a step. The runs share the device, and go on at once.
"""

import argparse
import json
import runpy
import statistics
import subprocess
import sys
import tempfile
from itertools import islice
from pathlib import Path

import torch
from speed_workloads import shrunk, workloads
from torch.nn.utils.rnn import pad_sequence

from workbench import Spec, export
from workbench.spec import with_settings

WINDOW = 20  # Steps, over which a loss is averaged.
CASES = [("bf16", 1), ("bf16", 2), ("bf16", 32), ("fp8", 1)]  # The precision, and the gradient accumulation steps.


def plain_losses(spec: Spec, folder: Path) -> list[float]:
    """Only the starting weights, the rows and the learning rates come from the script."""
    code = runpy.run_path(str(export(spec.replace(compile=False, strategy="ddp"), folder / "plain.py")))
    cfg, device = code["Config"](), "cuda" if torch.cuda.is_available() else "cpu"
    rows = code["encode_all"](cfg, code["build_tokenizer"](cfg), code["read_splits"](cfg)[0], code["encode"])
    model, losses = code["build_model"](cfg).to(device).train(), []
    optimizer = torch.optim.AdamW(model.parameters(), weight_decay=0)
    for step, indices in enumerate(islice(code["shuffled_steps"](cfg, len(rows), 0), cfg.max_steps), 1):
        labels = pad_sequence([torch.tensor(ids) for ids in rows[indices]["input_ids"]], True, -100).to(device)
        with torch.autocast(device, torch.bfloat16):
            loss = model(input_ids=labels.clamp(min=0), labels=labels).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), cfg.clip)
        optimizer.param_groups[0]["lr"] = code["learning_rate"](cfg, step, cfg.max_steps)
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    return losses


def start(spec: Spec, folder: Path) -> subprocess.Popen[bytes]:
    command = [sys.executable, str(export(spec, folder / "train.py")), "--out", str(folder)]
    return subprocess.Popen(command, stdout=subprocess.DEVNULL)


def script_losses(process: subprocess.Popen[bytes], folder: Path) -> list[float]:
    if process.wait():
        raise SystemExit("A run failed.")
    events = list(map(json.loads, (folder / "events.jsonl").read_text().splitlines()))
    if notes := [event["message"] for event in events if event["event"] == "note"]:
        raise SystemExit(notes[0])
    return [event["loss"] for event in events if event["event"] == "step"]


def windows(losses: list[float]) -> list[float]:
    return [statistics.mean(losses[start : start + WINDOW]) for start in range(0, len(losses), WINDOW)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--small", action="store_true", help="shrink the model and the rows for a CPU")
    parser.add_argument("--set", action="append", default=[], metavar="KEY=VALUE")
    options = parser.parse_args()
    spec = workloads(options.data.resolve())["gpt2-xl-no-dropout"].spec.replace(model_overrides={}, max_length=256)
    spec = (shrunk(spec) if options.small else spec).replace(batch_size=32, weight_decay=0, devices=1, precision="bf16")
    spec = with_settings(spec.replace(max_steps=200, learning_rate=3e-4), options.set)
    columns = f"Last {WINDOW} steps' loss | The plain loop's | Worst gap over {WINDOW} steps"
    print(f"| The script in | Gradient accumulation steps | {columns} |")
    print("|---" * 5 + "|")
    with tempfile.TemporaryDirectory() as scratch:
        folders, runs = {case: Path(tempfile.mkdtemp(dir=scratch)) for case in CASES}, {}
        for precision, accumulation in sorted(CASES, key=lambda case: -case[1]):  # The slowest first.
            job = spec.replace(precision=precision, micro_batch_size=spec.batch_size // accumulation)
            runs[precision, accumulation] = start(job, folders[precision, accumulation])
        plain = windows(plain_losses(spec, Path(scratch)))
        for case in sorted(CASES, key=lambda case: case[1]):
            tuned = windows(script_losses(runs[case], folders[case]))
            gap = max(abs(mine / theirs - 1) for mine, theirs in zip(tuned, plain, strict=True))
            print(f"| {case[0]} | {case[1]} | {tuned[-1]:.4f} | {plain[-1]:.4f} | {gap:.2%} |", flush=True)


if __name__ == "__main__":
    main()
