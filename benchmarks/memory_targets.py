"""Large models on small machines: each plan beside what its run took. A smaller GPU is stood in for by a cap."""

import argparse
import json
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from harness import Case, gib
from random_models import saved_model
from speed_report import memory_line, save_line
from speed_workloads import LLAMA_8B, alpaca, full_rows, shaped, shrunk
from trials import Figures, Probe, run_trial, settings_line

from workbench import Spec
from workbench.gpus import gpu_named
from workbench.hardware import GIB
from workbench.models.shapes import SHAPES
from workbench.spec import with_settings

OUTSIDE_TORCH = 1820 * 2**20  # The driver, CUDA's context and NCCL take this much of a GPU.
QWEN, LLAMA_70B = "Qwen/Qwen3-30B-A3B", "meta-llama/Meta-Llama-3-70B"
LONG_ROW = 80_000


@dataclass(frozen=True)
class Target:
    spec: Spec
    probe: Probe = Probe(4, 2)  # noqa: RUF009 - it is frozen
    model: str = "llama-8b"
    whole: str = ""  # The model that this one stands for, which is planned first.


def targets(data: Path, tokenizer: str) -> dict[str, Target]:
    full, chats = full_rows(data).replace(devices=1), alpaca(data, tokenizer).replace(devices=1)
    lora = full.replace(tuning="lora", lora_rank=16, batch_size=2, micro_batch_size=1)
    qlora = lora.replace(quantize="nf4")
    long = qlora.replace(max_length=LONG_ROW, batch_size=1, model_overrides={"max_position_embeddings": 131072})
    gpt2 = full.replace(**shaped("openai-community/gpt2-xl", n_layer=52, n_embd=3072, n_head=24), init="random")
    gpt2 = gpt2.replace(max_length=1024, batch_size=2, strategy="zero2", offload="optimizer", compile=False)
    return {
        "qlora-80k": Target(long.replace(gpu="24GB"), Probe(1, 1)),
        "qlora": Target(qlora.replace(activation_checkpointing=True)),
        "qlora-offload": Target(qlora.model_copy(update={"activation_checkpointing": "offload"})),
        "lora-2048": Target(lora),
        "qwen-quarter": Target(qlora.replace(lora_rank=8, activation_checkpointing=True), model="qwen", whole=QWEN),
        "70b-at-8b": Target(qlora.replace(gpu="24GB", devices=2, host_memory=128), Probe(2), whole=LLAMA_70B),
        "lora-alpaca": Target(chats, Probe(30, 10)),
        "nf4-alpaca": Target(chats.replace(quantize="nf4"), Probe(30, 10)),
        "nf4-t4": Target(chats.replace(quantize="nf4", gpu="T4", host_memory=12), Probe(4, 2, before_ampere=True)),
        "8bit": Target(full.replace(optimizer="adamw_8bit", batch_size=16)),
        "gpt2-6b-save": Target(gpt2, Probe(1, saves=True, draws_on_device=True), model=""),
    }


def write_long_rows(spec: Spec, folder: Path) -> Spec:
    """Running text is cut into rows a batch of lines at a time, which would leave these short."""
    text = Path(str(spec.train)).read_text()
    rows = [{"text": text[start : start + LONG_ROW + 100]} for start in range(0, 4 * LONG_ROW, LONG_ROW)]
    (folder / "long.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    return spec.replace(train=folder / "long.jsonl", text="text", target="")


def plan_whole(case: Case, spec: Spec, name: str) -> Figures:
    case.prepare("random_models:write_model", case.folder / "whole", SHAPES[name], False)
    planned: Figures = case.prepare("trials:plan_and_export", spec.replace(model=case.folder / "whole"), None)
    figures = f"peak {gib(planned['memory']['peak'])}, needed {gib(planned['memory']['needed'])}"
    verdict = f"{'fits' if planned['fits'] else 'DOES NOT FIT'} on {planned['ranks']} x {spec.gpu or 'this GPU'}"
    case.report(f"{name} {verdict}: {settings_line(planned)}, {figures}, host {gib(planned['host'])}", planned=planned)
    return planned


def measure_target(options: argparse.Namespace, target: Target, case: Case) -> None:
    spec = with_settings(target.spec, options.set)
    probe = replace(target.probe, steps=spec.max_steps or target.probe.steps)
    if spec.max_length == LONG_ROW:
        spec = write_long_rows(spec, case.folder)
    if target.whole:
        settled = plan_whole(case, spec, target.whole)["spec"]
        keys = ("strategy", "offload", "activation_checkpointing", "micro_batch_size", "compile", "packing")
        same: dict[str, Any] = {key: settled[key] for key in keys}
        spec = spec.replace(**same, devices=[0, 0] if spec.devices == 2 else 1)
    if target.model != "llama-8b":
        case.take_disk()
    if target.model == "qwen":
        shape = SHAPES[QWEN] | {"num_hidden_layers": SHAPES[QWEN]["num_hidden_layers"] // 4}
        spec = spec.replace(model=saved_model(case, "qwen-quarter", shape, options.small, kept=False))
    elif target.model:
        spec = spec.replace(model=saved_model(case, "llama-8b", LLAMA_8B, options.small))
    if spec.gpu:
        probe = replace(probe, memory_cap=gpu_named(spec.gpu).memory - OUTSIDE_TORCH)
    if spec.devices == [0, 0]:  # Each rank has a cap of its own, where the planner would halve the named GPU.
        spec = spec.replace(gpu=None)
    if options.small:
        spec = shrunk(spec).replace(gpu=None, compile=False)
        probe = replace(probe, steps=min(probe.steps, 4), warm_up=probe.warm_up and min(probe.warm_up, 2))
    room = probe.memory_cap and probe.memory_cap + OUTSIDE_TORCH + GIB // 2
    trial = run_trial(case, spec, probe, room, TORCHINDUCTOR_COMPILE_THREADS="4")
    planned, seen = trial.planned, trial.memory
    line = (
        f"{settings_line(planned)}{'' if planned['fits'] else ', PLANNED NOT TO FIT'}, {memory_line(trial)} "
        f"({gib(seen['unmapped'])} a process, {gib(seen['pinned'])} pinned), reserved {gib(seen['reserved'])}, "
        f"tokens/s {planned['speed'] or 0:,.0f}/{trial.speed:,.0f}{'' if probe.timed else ' (not alone)'}, "
        f"{trial.tokens:,.0f} a step, loss {trial.counted[-1]['loss']:.2f}"
    )
    if probe.saves:
        line += f", {save_line(trial)}"
    line += "".join(f"\n  note: {note[:200]}" for note in trial.notes)
    case.report(line, speed=trial.speed, planned=planned, measured=seen, events=trial.events)
