"""The cases in which another trainer runs a workload."""

import argparse
import os
import runpy
import shutil
import statistics
import sys
from itertools import islice
from pathlib import Path
from typing import Any

from harness import Case, gib
from random_models import saved_model
from speed_workloads import ON_DISK, Workload
from trials import Figures, plan_and_export

from workbench import Spec
from workbench.hardware import GIB

# And what each imports first.
TUNERS = {
    "trl": ("trl.trainer.sft_trainer", "peft"),
    "trl-dpo": ("trl.trainer.dpo_trainer", "peft"),
    "unsloth": ("unsloth",),
}
REHEARSAL_LAYERS, REHEARSAL_ROOM = 2, 12 * GIB


def export_plain(spec: Spec, script: Path) -> Figures:
    """The peers take their model and their rows from a script with no speed-ups in it."""
    return plan_and_export(spec.replace(compile=False, strategy="ddp", offload="none"), script)


def rows_of_steps(spec: Spec, script: Path, steps: int) -> tuple[Figures, list[Any]]:
    settled = export_plain(spec.replace(quantize="none"), script)["spec"]
    code = runpy.run_path(str(script))
    cfg = code["Config"]()
    examples = code["encode_all"](cfg, code["build_tokenizer"](cfg), code["read_splits"](cfg)[0], code["encode"])
    examples = examples.select_columns(["input_ids", "labels"])
    return settled, [
        list(examples.select(rows)) for rows in islice(code["shuffled_steps"](cfg, len(examples), 0), steps)
    ]


def report_peer(case: Case, result: Figures, warm_up: int) -> None:
    """The speed is the median step's, which forgives a peer for compiling again."""
    if not (steps := result["steps"][warm_up:]):
        return case.report(f"{result['setting']} {result.get('error', '')[-300:] or 'runs out of memory'}", **result)
    speed = statistics.median(step["tokens"] / step["seconds"] for step in steps)
    whole = sum(step["tokens"] for step in steps) / sum(step["seconds"] for step in steps)
    line = f"{speed:,.0f} tokens/s ({whole:,.0f} over the whole time), {result['setting']}"
    line += f", peak {gib(max(step['memory'] for step in steps))}"
    if profile := result.get("profile"):
        line += f", padding {result['padding']:.0%}, loss {result['loss']:.2f}, attention {profile['attention'][:48]}"
        line += ", OTHER LABELS" * (not result["same_labels"])
    else:
        line += f", first step {result['steps'][0]['seconds']:.0f} s"
    case.report(line, speed=speed, **result)


def run_trainer(options: argparse.Namespace, work: Workload, variant: str, case: Case) -> None:
    worker, script = case.worker("speed_peer"), case.folder / "plain.py"
    case.prepare("speed_peers:export_plain", work.spec, script)
    job = script, variant, options.peer_rows or work.peers[variant], work.steps, options.deepspeed_config
    with case.room(case.machine.gpu, case.machine.host if variant == "deepspeed" else 16 * GIB):
        seconds = case.timeout * len(job[2])
        worker.call(
            "speed_peer:try_sizes", *job, seconds=seconds, result=lambda one: report_peer(case, one, work.warm_up)
        )


def with_tokenizer(case: Case, model: Path, tokenizer: str) -> str:
    """Unsloth wants the tokenizer in the model's folder."""
    folder = shutil.copytree(model, case.folder / model.name, copy_function=os.symlink)
    case.prepare("speed_peers:save_tokenizer", tokenizer, folder)
    return str(folder)


def save_tokenizer(name: str, folder: Path) -> None:
    from transformers import AutoTokenizer

    AutoTokenizer.from_pretrained(name).save_pretrained(folder)


def run_tuner(options: argparse.Namespace, work: Workload, peer: str, case: Case) -> None:
    """A model of few layers fills the compile cache first, beside the other cases, since the real one needs the GPU."""
    spec, cache = work.spec, str(case.folder / "cache")
    environment = {"python": os.environ.get(f"{peer.partition('-')[0].upper()}_PYTHON", sys.executable), "cache": cache}
    environment |= {"UNSLOTH_DISABLE_STATISTICS": "1", "PYTORCH_CUDA_ALLOC_CONF": "expandable_segments:True"}
    rehearsal = case.worker(*TUNERS[peer], **environment)
    name, shape = work.on_disk, ON_DISK[work.on_disk]
    shallow = saved_model(case, f"{name}-shallow", shape | {"num_hidden_layers": REHEARSAL_LAYERS}, options.small)
    settled, steps = case.harness.once(
        f"rows of {spec.train}",
        lambda: case.prepare(
            "speed_peers:rows_of_steps", spec.replace(model=shallow), case.folder / "plain.py", work.steps
        ),
    )
    job = settled | {"quantize": spec.quantize, "model": with_tokenizer(case, shallow, settled["tokenizer"])}

    def report_tries(tries: list[Figures], rehearsed: bool = False) -> None:
        for error in dict.fromkeys(one["error"] for one in tries if one.get("error")):
            case.harness.fail(case.name, error)
        if options.rehearse or not rehearsed:
            outcomes = [f"{one['setting']} {one['speed']:,.0f}" for one in tries]
            case.report("tried " + "; ".join(outcomes).replace(" padding-free", ""), tries=tries)
        elif not any(one["speed"] for one in tries):
            raise RuntimeError("No setting works.")

    rehearsal.call("os:getpid", seconds=case.timeout)
    with case.machine.room(-1, REHEARSAL_ROOM, 6 * GIB):
        try:
            arguments = peer, job | {"timed": False}, steps, work.warm_up
            rehearsal.call(
                "speed_tuners:measure", *arguments, seconds=case.timeout, tried=lambda tries: report_tries(tries, True)
            )
        finally:
            rehearsal.close()
    if options.rehearse:
        return
    worker = case.worker(*TUNERS[peer], **environment)
    model = with_tokenizer(case, saved_model(case, name, shape, options.small), settled["tokenizer"])
    worker.call("os:getpid", seconds=case.timeout)
    with case.room(case.machine.gpu, 8 * GIB):
        worker.call(
            "speed_tuners:measure", peer, job | {"timed": True, "model": model}, steps, work.warm_up,
            seconds=case.timeout, tried=report_tries, result=lambda result: report_peer(case, result, 1),
        )  # fmt: skip
