"""Slurm's commands: submitting a job, querying its status, and signalling it."""

import contextlib
import os
import shutil
import subprocess
import threading
import time
from dataclasses import dataclass
from pathlib import Path

from ...errors import UserError
from ..store.folder import EVENTS, LOG, RECORD
from ..store.record import Record

# One query every ASK_EVERY seconds serves all runs, so that a long list or many monitors do not load the cluster's
# controller.
ASK_EVERY = 5
COMMAND_TIMEOUT = 60
CLOCK_SKEW = 60  # Between this machine and a file server, in seconds.
ENDED = {
    "", "BOOT_FAIL", "CANCELLED", "COMPLETED", "DEADLINE", "FAILED", "NODE_FAIL", "OUT_OF_MEMORY", "PREEMPTED",
    "REVOKED", "TIMEOUT",
}  # fmt: skip


@dataclass(frozen=True)
class JobStatus:
    """What squeue says about one Slurm job."""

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
class _QueueListing:
    """The latest output of squeue for one user's jobs."""

    jobs: dict[str, JobStatus] | None = None
    asked: float = 0.0
    answered: float = 0.0

    def renew(self, user: int) -> None:
        asked = time.time()
        with contextlib.suppress(UserError):  # Jobs keep running while the controller restarts.
            output = _run("squeue", "--noheader", "--all", f"--user={user}", "--states=all", "--format=%i|%T|%r|%k")
            rows = (line.split("|", 3) for line in output.splitlines())
            self.jobs, self.asked = {row[0]: JobStatus(*row[1:]) for row in rows}, asked
        self.answered = time.time()

    def misses_start(self, record: Record, folder: Path) -> bool:
        """Whether the job was pending at the last query, but has written an event since."""
        status = (self.jobs or {}).get(str(record.slurm_job), JobStatus())
        try:
            return bool(status.waiting_for) and (folder / EVENTS).stat().st_mtime > self.answered
        except OSError:
            return False


_lock = threading.Lock()
_listings: dict[int, _QueueListing] = {}


def is_present() -> bool:
    return shutil.which("sbatch") is not None


def submit(batch_file: Path, record: Record) -> int:
    output = str(batch_file.with_name(LOG)).replace("%", "%%")
    options = [
        "--parsable",
        f"--output={output}",
        f"--comment={_job_comment(record)}",
        f"--chdir={record.working_folder}",
    ]
    return int(_run("sbatch", *options, str(batch_file)).split()[-1].partition(";")[0])


def cancel(job_id: int, signal: str | None) -> None:
    """With a signal, Slurm only delivers it to the job's processes, and leaves it to them to exit."""
    _run("scancel", *([f"--signal={signal}"] if signal else []), str(job_id))


def status_of(folder: Path, record: Record) -> JobStatus | None:
    """None if the run was not submitted to Slurm, or if Slurm cannot be queried from here."""
    if not (record.slurm_job and record.is_original(folder)):
        return None
    try:
        written = (folder / RECORD).stat()
    except OSError:
        return None
    with _lock:
        listing = _listings.setdefault(written.st_uid, _QueueListing())
        # A job that was submitted since the last query is missing from the listing.
        is_new = listing.asked - CLOCK_SKEW < written.st_mtime and str(record.slurm_job) not in (listing.jobs or {})
        is_outdated = listing.jobs is not None and (is_new or listing.misses_start(record, folder))
        if time.time() - listing.answered > ASK_EVERY or is_outdated:
            listing.renew(written.st_uid)
        if listing.jobs is None:
            return None
        status = listing.jobs.get(str(record.slurm_job), JobStatus())
    return status if status.comment == _job_comment(record) else JobStatus()  # Slurm reuses job IDs.


def _job_comment(record: Record) -> str:
    return f"workbench-{record.launched:.3f}"


def _run(*command: str) -> str:
    # A notebook inside an allocation has that job's SLURM_ variables, and a user's SQUEUE_ variables could hide jobs.
    inherited = {k: v for k, v in os.environ.items() if not k.startswith(("SLURM_", "SQUEUE_", "SCANCEL_"))}
    settings = {k: v for k, v in os.environ.items() if k.startswith(("SLURM_CONF", "SLURM_CLUSTERS", "SLURM_JWT"))}
    try:
        done = subprocess.run(
            command,
            env=inherited | settings,
            capture_output=True,
            text=True,
            errors="replace",
            timeout=COMMAND_TIMEOUT,
            check=False,
        )
    except (OSError, subprocess.TimeoutExpired) as error:
        raise UserError(f"{command[0]} did not answer: {error}. Check Slurm with `sinfo`.") from None
    if done.returncode:
        raise UserError(f"Slurm refused: {done.stderr.strip()}\nCheck slurm_options against `sinfo`.")
    return done.stdout
