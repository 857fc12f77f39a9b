"""Slurm's commands: submitting a job, asking after it, and signalling it."""

import os
import shutil
import subprocess
import threading
import time
from dataclasses import dataclass
from pathlib import Path

from ..errors import UserError
from .folder import LOG, RECORD
from .record import Record

# One question a while serves all runs, so that a long list or many monitors do not load the cluster's controller.
ASK_EVERY = 3
PATIENCE = 60
ENDED = {
    "", "BOOT_FAIL", "CANCELLED", "COMPLETED", "DEADLINE", "FAILED", "NODE_FAIL", "OUT_OF_MEMORY", "PREEMPTED",
    "REVOKED", "TIMEOUT",
}  # fmt: skip


@dataclass(frozen=True)
class Job:
    state: str = ""  # Empty once Slurm has forgotten the job.
    reason: str = ""
    comment: str = ""

    @property
    def active(self) -> bool:
        return self.state not in ENDED

    @property
    def waiting_for(self) -> str:
        return f"Slurm ({self.reason})".replace(" (None)", "") if self.state == "PENDING" else ""


_lock = threading.Lock()
_asked_at = 0.0
_jobs: dict[str, Job] | None = None


def is_present() -> bool:
    return shutil.which("sbatch") is not None


def submit(batch_file: Path, record: Record) -> int:
    output = str(batch_file.with_name(LOG)).replace("%", "%%")
    options = ["--parsable", f"--output={output}", f"--comment={_mark(record)}", f"--chdir={record.working_folder}"]
    return int(_run("sbatch", *options, str(batch_file)).split()[-1].partition(";")[0])


def cancel(job: int, signal: str | None) -> None:
    """With a signal, the job's processes get that and Slurm leaves the rest to them."""
    _run("scancel", *([f"--signal={signal}"] if signal else []), str(job))


def job_of(folder: Path, record: Record) -> Job | None:
    """None if the run is not Slurm's, or Slurm cannot be asked from here."""
    global _asked_at, _jobs
    if not (record.slurm_job and record.is_original(folder)):
        return None
    with _lock:
        if time.time() - _asked_at > ASK_EVERY or _is_newer(folder, _asked_at):
            asking, _jobs = time.time(), _ask()
            _asked_at = asking if time.time() - asking < 1 else time.time()  # A slow controller is asked less often.
        if _jobs is None:
            return None
        job = _jobs.get(str(record.slurm_job), Job())
    return job if job.comment == _mark(record) else Job()  # Slurm reuses its numbers.


def _is_newer(folder: Path, moment: float) -> bool:
    try:
        return moment < (folder / RECORD).stat().st_mtime + 0.05 < time.time() + 1
    except OSError:
        return False


def _mark(record: Record) -> str:
    return f"workbench-{record.launched:.3f}"


def _ask() -> dict[str, Job] | None:
    try:
        lines = _run("squeue", "--noheader", "--all", "--states=all", "--format=%i|%T|%r|%k").splitlines()
    except UserError:
        return _jobs  # A controller that is restarting ends no job.
    return {fields[0]: Job(*fields[1:]) for line in lines if len(fields := line.split("|", 3)) == 4}


def _run(*command: str) -> str:
    # A notebook inside an allocation has that job's SLURM_ variables, and a user's SQUEUE_ ones would hide jobs.
    inherited = {k: v for k, v in os.environ.items() if not k.startswith(("SLURM_", "SQUEUE_", "SCANCEL_"))}
    settings = {k: v for k, v in os.environ.items() if k.startswith(("SLURM_CONF", "SLURM_CLUSTERS", "SLURM_JWT"))}
    try:
        done = subprocess.run(
            command,
            env=inherited | settings,
            capture_output=True,
            text=True,
            errors="replace",
            timeout=PATIENCE,
            check=False,
        )
    except (OSError, subprocess.TimeoutExpired) as error:
        raise UserError(f"{command[0]} did not answer: {error}. Check Slurm with `sinfo`.") from None
    if done.returncode:
        raise UserError(f"Slurm refused: {done.stderr.strip()}\nCheck slurm_options against `sinfo`.")
    return done.stdout
