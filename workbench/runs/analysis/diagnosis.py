"""The cause of a failed run's error in plain words, with advice and, where possible, an automatic fix."""

import contextlib
import re
import shutil
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

from ...recipe.runtime.checkpoints.integrity import checkpoints_in
from ...recipe.runtime.identity import identity_in, rescue_folder
from ...recipe.runtime.sizes import largest_micro_batch
from ...tasks import TASKS
from ..store.folder import LOG, SCRIPT, SPEC, STACKS, read_bytes
from ..store.record import Record
from ..store.script_config import config_of_run, constants_of
from .summary import number_text


@dataclass(frozen=True)
class Fix:
    title: str
    # A resume keeps the steps so far. A relaunch starts a new run, for a change that needs another script or that
    # changes the result.
    action: Literal["resume", "relaunch", "unlock"] = "resume"
    changes: dict[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class Diagnosis:
    error: str  # The original message.
    cause: str = ""  # Empty for an error that matches no known pattern.
    advice: str = ""
    fix: Fix | None = None

    def __str__(self) -> str:
        return f"{self.cause} {self.advice}\n{self.error}" if self.cause else self.error


@dataclass(frozen=True)
class _FailedRun:
    folder: Path
    config: dict[str, Any]  # The script's Config, with the changes of the latest resume.
    has_spec: bool

    def relaunch(self, title: str, **changes: Any) -> Fix | None:
        return Fix(title, "relaunch", changes) if self.has_spec else None

    def smaller_micro_batch(self) -> Fix | None:
        micro = self.config.get("micro_batch_size")
        if type(micro) is not int or not 1 < micro < 1 << 24:
            return None
        smaller = largest_micro_batch(micro, micro // 2)
        return Fix(f"Resume with micro-batch size {smaller}", changes={"micro_batch_size": smaller})


Explanation = tuple[str, str, Fix | None]  # The cause, the advice and the fix.


def _gpu_memory(run: _FailedRun) -> Explanation:
    cause = "The GPU ran out of memory."
    if fix := run.smaller_micro_batch():
        advice = "A smaller micro-batch size needs less memory. The global batch size and the result stay the same."
        return cause, advice, fix
    advice = (
        "Shard or offload with ZeRO-3, train an adapter with LoRA or QLoRA, lower max_length, or stop other "
        "programs that use the GPU."
    )
    if Record.read(run.folder).settings.get("activation_checkpointing") in (True, "offload"):
        return cause, advice, None
    fix = run.relaunch("Relaunch with activation checkpointing", activation_checkpointing=True)
    return cause, f"Turn on activation_checkpointing. If that is not enough: {advice[0].lower()}{advice[1:]}", fix


def _host_memory(run: _FailedRun) -> Explanation:
    return "The machine ran out of memory.", "Offload less, use fewer devices, or close other programs.", None


def _killed(run: _FailedRun) -> Explanation:
    cause = "A process was killed. Unless someone killed it on purpose, the machine ran out of memory."
    return cause, "If so, offload less, use fewer devices, or close other programs.", None


def _shared_memory(run: _FailedRun) -> Explanation:
    advice = "Make /dev/shm larger by starting the container with --shm-size=8g or --ipc=host. Then resume."
    return "The processes ran out of shared memory.", advice, None


def _not_finite(run: _FailedRun) -> Explanation:
    cause, learning_rate = "The loss is no longer a finite number.", run.config.get("learning_rate")
    if run.config.get("precision") == "fp16":
        fix = run.relaunch("Relaunch in bf16", precision="bf16")
        return cause, "The model overflows in fp16 mixed precision. Use bf16, or fp32 on a GPU that lacks bf16.", fix
    if not isinstance(learning_rate, float):
        return cause, "The learning rate is most likely too high.", None
    # A tenth of an absurd learning rate is still absurd.
    lower = min(float(f"{learning_rate / 10:.3g}"), _default_learning_rate(run.folder))
    advice = f"The learning rate of {number_text(learning_rate)} is most likely too high. Try {number_text(lower)}."
    return cause, advice, run.relaunch(f"Relaunch with learning rate {number_text(lower)}", learning_rate=lower)


def _default_learning_rate(folder: Path) -> float:
    name = None
    with contextlib.suppress(SyntaxError, ValueError):  # The script may have been damaged since.
        name = constants_of(read_bytes(folder / SCRIPT).decode(errors="replace")).get("JOB", {}).get("task")
    is_full = Record.read(folder).settings.get("tuning", "full") == "full"
    return next((task for known, task in TASKS.items() if known == name), TASKS["causal_lm"]).learning_rates[
        not is_full
    ]


def _op_build(run: _FailedRun) -> Explanation:
    advice = "It needs a working C++ compiler, ninja, and for NVMe libaio-dev. Install them and resume"
    if run.config.get("offload") == "nvme":
        fix = run.relaunch("Relaunch with offload to host memory", offload="all")
    else:
        fix = run.relaunch("Relaunch with FSDP", strategy="fsdp", offload="auto", deepspeed={})
    return "DeepSpeed could not build one of its ops.", f"{advice}, or choose settings that do not need the op.", fix


def _hang(run: _FailedRun) -> Explanation:
    if any(b"file_baton.py" in read_bytes(stack) for stack in (run.folder / STACKS).glob("rank-*.txt")):
        cause = "The run waited for a lock file that an interrupted build of a DeepSpeed op left behind."
        advice = "Remove the files named `lock` under $TORCH_EXTENSIONS_DIR or ~/.cache/torch_extensions, and resume."
        return cause, advice, Fix("Remove the lock and resume", "unlock")
    advice = (
        f"{STACKS}/ in the run's folder has each rank's stack trace. If the run was only slow, resume it with a "
        "larger hang_timeout."
    )
    return "The run hung: it made no progress within its timeout.", advice, None


def _collective_timeout(run: _FailedRun) -> Explanation:
    advice = (
        "One rank was stuck or far slower than the others, or the network between nodes failed. Set "
        "NCCL_DEBUG=INFO for details."
    )
    return "The ranks gave up waiting for one another.", advice, None


def _gated_model(run: _FailedRun) -> Explanation:
    advice = "Accept its terms on its Hugging Face page, run `hf auth login`, and resume."
    return "The model or dataset is gated, and you do not have access yet.", advice, None


def _missing_model(run: _FailedRun) -> Explanation:
    advice = "Check its name or path, and the network. A private model needs `hf auth login`."
    return "The model could not be found.", advice, None


def _full_disk(run: _FailedRun) -> Explanation:
    places = {run.folder: "its folder"}
    with contextlib.suppress(OSError, KeyError):
        rescue = rescue_folder(identity_in(run.folder))
        places[rescue] = str(rescue)
    saved = [(one.step, where) for place, where in places.items() for one in checkpoints_in(place) if not one.fault]
    if saved:
        outlook = "The run goes on from the checkpoint of step {:,}, in {}.".format(*max(saved))
    else:
        unless = ", unless sync_path has one" * bool(run.config.get("sync_path"))
        outlook = f"The run's folder has no checkpoint, so it will train from step 0 again{unless}."
    advice = f"Free some disk space and resume. {outlook} A lower keep_checkpoints needs less space."
    return "The disk is full.", advice, None


# The first match wins. Shared memory comes before the disk, because its errors also say "no space left".
ERROR_PATTERNS: dict[Callable[[_FailedRun], Explanation], list[str]] = {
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
    explain = next((explain for explain, signs in ERROR_PATTERNS.items() if re.search("|".join(signs), error)), None)
    # On a full disk, even the error could not be written to the log.
    if explain is None and LOG in error and _is_full(folder):
        explain = _full_disk
    if explain is None:
        return Diagnosis(error)
    run = _FailedRun(folder, config_of_run(folder) | Record.read(folder).changes, (folder / SPEC).is_file())
    return Diagnosis(error, *explain(run))


def _is_full(folder: Path) -> bool:
    try:
        return shutil.disk_usage(folder).free < 1 << 20
    except OSError:
        return False
