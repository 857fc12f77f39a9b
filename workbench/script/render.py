"""The whole text of train.py."""

import re
import textwrap
from dataclasses import replace
from typing import Any

from .assemble import Assembly, Parts, read_module
from .card import model_card
from .job import Job
from .literals import config_class, literal

# The same ranges as in pyproject.toml. A test holds them together.
RANGES = {
    "torch": ">=2.11,<3",
    "lightning": ">=2.6,<3",
    "transformers": ">=5.17,<6",
    "datasets": ">=4,<6",
    "peft": ">=0.18,<1",
    "accelerate": ">=1.10,<2",
    "deepspeed": ">=0.20.3,<0.21",
    "bitsandbytes": ">=0.48,<1",
    "torchao": ">=0.18,<1",
}
TITLES = {
    "classification": "a classifier",
    "regression": "a regressor",
    "seq2seq": "a sequence-to-sequence model",
    "causal_lm": "a causal language model",
}
STRATEGIES = {"ddp": "DDP", "fsdp": "FSDP", "zero1": "ZeRO-1", "zero2": "ZeRO-2", "zero3": "ZeRO-3"}


def assemble(parts: Parts, values: dict[str, Any], *entry_points: str) -> Assembly:
    """The code, under a Config that has the fields which the code reads."""
    wanted = Assembly(parts, entry_points).settings_read
    choices = {key: options for key, options in _choices(parts).items() if key in wanted}
    rewritten = {"Config": config_class(values, wanted), "CHOICES": f"CHOICES = {literal(choices, used=10)}"}
    rewritten["MAY_CHANGE"] = _among(read_module("checkpoints.sameness").definitions["MAY_CHANGE"], wanted)
    return Assembly(replace(parts, rewritten=parts.rewritten | rewritten), entry_points)


def _among(definition: str, fields: set[str]) -> str:
    """A list of settings with its comment, less those that this script lacks."""
    head, _, names = definition.partition(" = ")
    kept = ", ".join(literal(name) for name in re.findall(r'"(\w+)"', names) if name in fields)
    return f"{head} = [\n{textwrap.indent(textwrap.fill(kept, 112), '    ')},\n]  # fmt: skip"


def _choices(parts: Parts) -> dict[str, list[str]]:
    """The values that the chosen parts can serve. With any other, a flag or an edit would silently do nothing."""
    strategy = parts.chosen.get("devices.strategy")
    zero_offloads = ["none", "optimizer", "all"] if "devices.nvme" in parts.omitted else ["nvme"]
    precisions = ["fp32", "bf16", "fp16"] if "model.float8" in parts.omitted else ["fp8"]
    return {
        "strategy": ["zero1", "zero2"] + ["zero3"] * ({"objective.compiled_blocks", "model.float8"} <= parts.omitted),
        "precision": ["fp32"] if strategy == "ddp" else precisions,
        "offload": ["none", "all"] if strategy == "fsdp" else zero_offloads,
        "pooling": ["cls", "mean", "last"],
    }


def with_main(assembly: Assembly) -> str:
    return assembly.text() + '\n\nif __name__ == "__main__":\n    main()\n'


def render(job: Job) -> str:
    spec, parts = job.spec, job.parts()
    parts.rewritten = {
        "JOB": "JOB = " + literal({"task": job.data.task, "layout": job.data.layout, "pooling": spec.pooling}),
        "MODEL_CARD": f'MODEL_CARD = """\\\n{model_card(job)}"""',
    }
    assembly = assemble(parts, job.values(), "main.main")
    count = spec.devices if isinstance(spec.devices, int) else len(spec.devices)
    header = [
        "# /// script",
        '# requires-python = ">=3.11"',
        "# dependencies = [",
        *(f'#     "{name}{RANGES.get(name, "")}",' for name in sorted(assembly.packages | _indirect_needs(job))),
        "# ]",
        "# ///",
        "",
        '# mypy: disable-error-code="import-untyped"',
        f'"""Train {TITLES[job.data.task]} with {STRATEGIES[spec.strategy]} in {spec.precision}.',
        "",
        *_commands(spec.nodes, count),
        "",
        "SIGTERM, SIGUSR1 or Ctrl-C ends training after the current step, with a checkpoint and the model.",
        "SIGUSR2 saves a checkpoint and goes on. With --resume, a run goes on from its newest checkpoint.",
        "`touch DIR/profile-requested` traces the next steps.",
        '"""',
    ]
    return "\n".join(header) + "\n\n" + with_main(assembly)


def _commands(nodes: int, devices: int) -> list[str]:
    if nodes == 1:
        return ["    python train.py --out DIR", f"    torchrun --nproc-per-node {devices} train.py --out DIR"]
    node = "--node-rank RANK --master-addr HOST"
    return [
        f"On each of the {nodes} nodes, with RANK from 0 to {nodes - 1} and HOST the address of node 0:",
        "",
        f"    torchrun --nnodes {nodes} --nproc-per-node {devices} {node} train.py --out DIR",
    ]


def _indirect_needs(job: Job) -> set[str]:
    """Packages that the libraries import on the script's behalf."""
    spec = job.spec
    protocol = (spec.sync_path or "").partition("://")[0]
    needs = {
        ("s3fs",): protocol in ("s3", "s3a"),
        ("gcsfs",): protocol in ("gs", "gcs"),
        ("adlfs",): protocol in ("az", "abfs"),
        ("paramiko",): protocol in ("sftp", "ssh"),
        ("nvidia-ml-py",): True,
        ("sentencepiece", "protobuf"): spec.tokenizer != "bytes",
        ("bitsandbytes", "accelerate"): spec.quantize != "none",
        ("tensorboard",): spec.logger == "tensorboard",
    }
    return {name for names, needed in needs.items() if needed for name in names}
