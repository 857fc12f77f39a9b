"""Slurm's commands: submitting a job, asking after it, and signalling it."""

import contextlib
import os
import shutil
import subprocess
import threading
import time
from dataclasses import dataclass
from pathlib import Path

from ..errors import UserError
from .folder import EVENTS, LOG, RECORD
from .record import Record

# One question a while serves all runs, so that a long list or many monitors do not load the cluster's controller.
ASK_EVERY = 5
PATIENCE = 60
CLOCK_SKEW = 60  # Between this machine and a file server, in seconds.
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


@dataclass
class _Answer:
    """One user's jobs."""

    jobs: dict[str, Job] | None = None
    asked: float = 0.0
    answered: float = 0.0

    def renew(self, user: int) -> None:
        asked = time.time()
        with contextlib.suppress(UserError):  # A controller that is restarting ends no job.
            listing = _run("squeue", "--noheader", "--all", f"--user={user}", "--states=all", "--format=%i|%T|%r|%k")
            rows = (line.split("|", 3) for line in listing.splitlines())
            self.jobs, self.asked = {row[0]: Job(*row[1:]) for row in rows}, asked
        self.answered = time.time()

    def misses_start(self, record: Record, folder: Path) -> bool:
        """The job was waiting when Slurm was last asked, and has written an event since."""
        job = (self.jobs or {}).get(str(record.slurm_job), Job())
        try:
            return bool(job.waiting_for) and (folder / EVENTS).stat().st_mtime > self.answered
        except OSError:
            return False


_lock = threading.Lock()
_answers: dict[int, _Answer] = {}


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
    if not (record.slurm_job and record.is_original(folder)):
        return None
    try:
        written = (folder / RECORD).stat()
    except OSError:
        return None
    with _lock:
        answer = _answers.setdefault(written.st_uid, _Answer())
        # A job that was submitted since the last question is missing from its answer.
        is_new = answer.asked - CLOCK_SKEW < written.st_mtime and str(record.slurm_job) not in (answer.jobs or {})
        is_outdated = answer.jobs is not None and (is_new or answer.misses_start(record, folder))
        if time.time() - answer.answered > ASK_EVERY or is_outdated:
            answer.renew(written.st_uid)
        if answer.jobs is None:
            return None
        job = answer.jobs.get(str(record.slurm_job), Job())
    return job if job.comment == _mark(record) else Job()  # Slurm reuses its numbers.


def _mark(record: Record) -> str:
    return f"workbench-{record.launched:.3f}"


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
