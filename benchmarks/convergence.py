"""The script's loss beside a plain loop's, with fp32 weights under bf16 autocast, on the same rows of real text.

    python benchmarks/convergence.py --data FOLDER [CASE ...] [--small] [--set KEY=VALUE ...]

FOLDER holds tinyshakespeare/input.txt. The model is GPT-2 (124 M) from scratch, without dropout, at 32 rows of 256
bytes a step. The runs share the device, and go on at once. The plain loop's optimizer is always AdamW.
"""

import argparse
import runpy
import statistics
from concurrent.futures import Future
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any

from harness import Case, Cases, chosen_names, new_parser, run_cases
from speed_workloads import shrunk, workloads
from trials import Probe, run_trial

from workbench import Spec
from workbench.hardware import GIB
from workbench.spec import with_settings

WINDOW = 20  # Steps, over which a loss is averaged.
CASES: dict[str, dict[str, Any]] = {
    "bf16-32-micro-batches": {"micro_batch_size": 1},
    "bf16-2-micro-batches": {"micro_batch_size": 16},
    "bf16": {},
    "fp8": {"precision": "fp8"},
    "adamw-8bit": {"optimizer": "adamw_8bit"},
}


def plain_losses(script: Path) -> list[float]:
    """Only the starting weights, the rows and the learning rates come from the script."""
    import torch
    from torch.nn.utils.rnn import pad_sequence

    code = runpy.run_path(str(script))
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


def windows(losses: list[float]) -> list[float]:
    return [statistics.mean(losses[start : start + WINDOW]) for start in range(0, len(losses), WINDOW)]


def run_plain(spec: Spec, plain: Future[list[float]], case: Case) -> None:
    try:
        worker, script = case.worker("script_probe", OMP_NUM_THREADS="2"), case.folder / "plain.py"
        case.prepare("speed_peers:export_plain", spec, script)
        with case.room(14 * GIB, 4 * GIB):
            losses = worker.call("convergence:plain_losses", script, seconds=case.timeout)
    except Exception as error:
        plain.set_exception(error)
        raise
    plain.set_result(windows(losses))
    case.report(f"last {WINDOW} steps' loss {plain.result()[-1]:.4f}", losses=losses)


def run_script(spec: Spec, plain: Future[list[float]], case: Case) -> None:
    trial = run_trial(case, spec, Probe(spec.max_steps or 0), OMP_NUM_THREADS="2", TORCHINDUCTOR_COMPILE_THREADS="4")
    losses = [step["loss"] for step in trial.of_kind("step")]
    gaps = [mine / theirs - 1 for mine, theirs in zip(windows(losses), plain.result(), strict=True)]
    line = (
        f"last {WINDOW} steps' loss {windows(losses)[-1]:.4f}, worst gap {max(map(abs, gaps)):.2%}; by {WINDOW} steps"
    )
    case.report(" ".join([line, *(f"{gap:+.1%}" for gap in gaps), *trial.notes]), losses=losses, gaps=gaps)


def parse(arguments: list[str] | None = None) -> tuple[argparse.Namespace, Cases]:
    parser = new_parser(__doc__)
    parser.add_argument("cases", nargs="*")
    options = parser.parse_args(arguments)
    spec = workloads(options.data or parser.error("Give --data."))["gpt2-xl-no-dropout"].spec
    spec = spec.replace(model_overrides={}, max_length=256)
    spec = (shrunk(spec) if options.small else spec).replace(batch_size=32, weight_decay=0, devices=1, precision="bf16")
    spec = with_settings(spec.replace(max_steps=200, learning_rate=3e-4, micro_batch_size=32), options.set)
    plain = Future[list[float]]()
    cases: Cases = {"plain": partial(run_plain, spec, plain)}
    for name in chosen_names(parser, options.cases, CASES):
        cases[name] = partial(run_script, spec.replace(**CASES[name]), plain)
    return options, {" ".join(["loss of", name, *options.set]): case for name, case in cases.items()}


if __name__ == "__main__":
    run_cases(*parse())
