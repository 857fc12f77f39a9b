"""A failed run's error in plain words, with its cure."""

import re
import shutil
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

from ..errors import UserError
from .folder import LOG, SCRIPT, SPEC, STACKS, read_bytes
from .record import Record
from .script_config import config_defaults, largest_micro_batch


@dataclass(frozen=True)
class Fix:
    title: str
    # A resume keeps the steps so far. A relaunch is a new run, for a change that needs another script or result.
    action: Literal["resume", "relaunch", "unlock"] = "resume"
    changes: dict[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class Diagnosis:
    error: str  # In the words of whatever raised it.
    cause: str = ""  # Empty for an error that is not known here.
    cure: str = ""
    fix: Fix | None = None

    def __str__(self) -> str:
        return f"{self.cause} {self.cure}\n{self.error}" if self.cause else self.error


@dataclass(frozen=True)
class _Case:
    folder: Path
    config: dict[str, Any]  # As the run last ran.
    has_spec: bool

    def relaunch(self, title: str, **changes: Any) -> Fix | None:
        return Fix(title, "relaunch", changes) if self.has_spec else None

    def smaller_passes(self) -> Fix | None:
        micro = self.config.get("micro_batch_size")
        if type(micro) is not int or not 1 < micro < 1 << 24:
            return None
        smaller = largest_micro_batch(micro, micro // 2)
        return Fix(f"Relaunch with micro-batch {smaller}", changes={"micro_batch_size": smaller})


Advice = tuple[str, str, Fix | None]


def _gpu_memory(case: _Case) -> Advice:
    cause = "The GPU ran out of memory."
    if fix := case.smaller_passes():
        return cause, "A smaller micro-batch needs less, and keeps the batch and the result the same.", fix
    cure = "Shard or offload with ZeRO-3, train an adapter, lower max_length, or free the card of other programs."
    if Record.read(case.folder).settings.get("activation_checkpointing") is True:
        return cause, cure, None
    fix = case.relaunch("Relaunch with activation checkpointing", activation_checkpointing=True)
    return cause, f"Turn on activation_checkpointing. If that is not enough: {cure[0].lower()}{cure[1:]}", fix


def _host_memory(case: _Case) -> Advice:
    return "The machine ran out of memory.", "Offload less, use fewer devices, or close other programs.", None


def _killed(case: _Case) -> Advice:
    cause = "A process was killed. Unless someone did that, the machine ran out of memory."
    return cause, "If so, offload less, use fewer devices, or close other programs.", None


def _shared_memory(case: _Case) -> Advice:
    cure = "Give /dev/shm more room: start the container with --shm-size=8g or --ipc=host. Then resume."
    return "The processes ran out of shared memory.", cure, None


def _not_finite(case: _Case) -> Advice:
    cause, rate = "The loss is no longer a finite number.", case.config.get("learning_rate")
    if case.config.get("precision") == "fp16":
        fix = case.relaunch("Relaunch in bf16", precision="bf16")
        return cause, "The model overflows in fp16: use bf16, or fp32 on a GPU without it.", fix
    lower = float(f"{rate / 10:.3g}") if isinstance(rate, float) else None
    fix = case.relaunch(f"Relaunch with learning rate {lower:g}", learning_rate=lower) if lower else None
    return cause, "The learning rate is most likely too high.", fix


def _op_build(case: _Case) -> Advice:
    cure = "It needs a working C++ compiler, ninja, and for NVMe libaio-dev. Install them and resume"
    if case.config.get("offload") == "nvme":
        fix = case.relaunch("Relaunch with offload to host memory", offload="all")
    else:
        fix = case.relaunch("Relaunch with FSDP", strategy="fsdp", offload="auto", deepspeed={})
    return "DeepSpeed could not build one of its ops.", f"{cure}, or do without the op.", fix


def _hang(case: _Case) -> Advice:
    if any(b"file_baton.py" in read_bytes(stack) for stack in (case.folder / STACKS).glob("rank-*.txt")):
        cause = "The run waited for a build lock, which a killed build of a DeepSpeed op has left behind."
        cure = "Remove the files named `lock` under $TORCH_EXTENSIONS_DIR or ~/.cache/torch_extensions, and resume."
        return cause, cure, Fix("Remove the lock and resume", "unlock")
    cure = (
        f"{STACKS}/ in its folder shows where each rank stood. If it was only slow, resume with a larger hang_timeout."
    )
    return "The run hung: it made no progress within its time-out.", cure, None


def _collective_timeout(case: _Case) -> Advice:
    cure = "One rank was stuck or far slower, or the network between nodes failed. NCCL_DEBUG=INFO tells more."
    return "The ranks gave up waiting for one another.", cure, None


def _gated_model(case: _Case) -> Advice:
    cure = "Accept its terms on its Hugging Face page, run `hf auth login`, and resume."
    return "The model or data set is gated, and you have no access yet.", cure, None


def _missing_model(case: _Case) -> Advice:
    cure = "Check its name or path, and the network. A private one needs `hf auth login`."
    return "The model could not be found.", cure, None


def _full_disk(case: _Case) -> Advice:
    cure = "Free some room and resume: the last whole checkpoint is safe. A lower keep_checkpoints needs less."
    return "The disk is full.", cure, None


# The first that matches counts. Shared memory comes before the disk, since it too has "no space left".
SIGNS: dict[Callable[[_Case], Advice], list[str]] = {
    _gpu_memory: ["(CUDA|HIP)( error:)? out of memory", "CUBLAS_STATUS_ALLOC_FAILED", r"^(torch\.)?OutOfMemoryError"],
    _shared_memory: [
        "SIGBUS", "Bus error", "/dev/shm", "</torch_", r"shared memory ?(segment|\(shm\)|object)",
        "allocate shared memory",
    ],
    _host_memory: [
        r"\b(_?Array)?MemoryError", "(can't|Cannot) allocate memory", "bad_alloc", "oom.kill", "OUT_OF_MEMORY",
    ],
    _killed: ["SIGKILL"],
    _full_disk: [
        "No space left on device", "quota exceeded", "Not enough disk space", "PytorchStreamWriter failed",
        "unexpected pos",
    ],
    _not_finite: ["^FloatingPointError", "loss scale already at minimum"],
    _op_build: [
        "Error building extension", "Unable to JIT load", "Ninja is required", "CUDAMismatchException",
        "MissingCUDAException", "CalledProcessError: Command .*'(-v|--version|-dumpversion)'",
    ],
    _hang: ["^HangError"],
    _collective_timeout: [
        "Timed out (waiting|after)", "collective operation timeout", "wait timeout after", "socket has timed out",
    ],
    _gated_model: ["gated (repo|dataset)", "GatedRepoError"],
    _missing_model: [
        "not a valid model identifier", "RepositoryNotFoundError", "Repo id must", "couldn't connect to",
        "Can't load (the )?(configuration|model|tokenizer)", "(no|have a) file named",
    ],
}  # fmt: skip


def diagnose(folder: Path, error: str) -> Diagnosis:
    advise = next((advise for advise, signs in SIGNS.items() if re.search("|".join(signs), error)), None)
    if advise is None and LOG in error and _is_full(folder):  # Then not even the error could be written down.
        advise = _full_disk
    if advise is None:
        return Diagnosis(error)
    try:
        config = config_defaults(read_bytes(folder / SCRIPT).decode(errors="replace"))
    except UserError:
        config = {}
    case = _Case(folder, config | Record.read(folder).changes, (folder / SPEC).is_file())
    return Diagnosis(error, *advise(case))


def _is_full(folder: Path) -> bool:
    try:
        return shutil.disk_usage(folder).free < 1 << 20
    except OSError:
        return False
