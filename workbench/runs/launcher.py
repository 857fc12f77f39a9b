"""Making a run's folder and setting it going."""

import contextlib
import os
import platform
import shutil
import socket
import time
from dataclasses import replace
from functools import cache
from importlib import metadata
from pathlib import Path, PurePath

from ..credentials import refuse_credentials, refuse_token_in
from ..errors import UserError
from ..spec import PATH_KEYS, Spec, SpecLike, anchor_paths, as_spec, changed_keys
from .cluster import sbatch_options, start_through_slurm
from .folder import LOG, SCRIPT, SPEC, claim
from .job import Job
from .local import need_of, start_supervised
from .record import Record
from .run import Run
from .script_config import config_defaults

LIBRARIES = (
    "training-workbench",
    "torch",
    "lightning",
    "transformers",
    "datasets",
    "peft",
    "deepspeed",
    "bitsandbytes",
    "torchao",
)


def launch(spec_or_script: SpecLike, out: str | os.PathLike[str] | None = None) -> Run:
    """Start training in the background, or queue it until its GPUs are free, and return at once.

    Takes a `Spec`, a dict of its keys, or the path of a TOML spec or of a script. The run gets a new folder under
    `./runs` (or `$WORKBENCH_RUNS`) unless `out` names a new or empty one.
    """
    if is_script(spec_or_script):
        assert isinstance(spec_or_script, str | os.PathLike)
        return start(read_script(Path(spec_or_script)), out=out, label=Path(spec_or_script).stem)

    from ..planning import plan  # Listing runs should not pay for this import.

    spec = as_spec(spec_or_script)
    refuse_credentials(changed_keys(spec))
    planned = plan(spec)
    return start(planned.checked_script(), spec, out, predicted_memory=planned.predicted_memory)


def is_script(source: SpecLike) -> bool:
    return isinstance(source, str | os.PathLike) and PurePath(source).suffix == ".py"


def start(
    script: str,
    spec: Spec | None = None,
    out: str | os.PathLike[str] | None = None,
    label: str = "",
    predicted_memory: int | None = None,
    *,
    cluster: Spec | None = None,
    sweep: str = "",
) -> Run:
    """Run exactly this text. `spec` is what it was generated from, and None for a script that someone has edited.

    For such a script, `cluster` may give the keys that say where it runs: nodes, slurm, slurm_options and gpu.
    """
    config, job = config_defaults(script), job_for(script, spec or cluster)
    check(job)
    model = config.get("model")
    folder = claim(out, PurePath(model).name if isinstance(model, str) else label)
    try:
        (folder / SCRIPT).write_text(script, encoding="utf-8")
        record = replace(new_record(folder, spec), predicted_memory=predicted_memory, sweep=sweep)
        if cluster and not spec:
            record = replace(record, changes=cluster.model_dump(include={"nodes", "slurm", "slurm_options", "gpu"}))
        dispatch(folder, record, job)
    except (UserError, OSError) as error:
        release(folder, keep_empty=out is not None)
        if isinstance(error, UserError):
            raise
        raise UserError(f"Cannot start a run in {folder}: {error.strerror}. Give another folder.") from None
    return Run(folder)


def job_for(script: str, spec: Spec | None) -> Job:
    config = config_defaults(script)
    refuse_credentials(config | (changed_keys(spec) if spec else {}))
    refuse_token_in(script)
    return Job.of(script, config, spec)


def check(job: Job) -> None:
    """Refuse what cannot start, before any file has changed."""
    job.require_launcher()
    if job.through_slurm:
        sbatch_options(job)
    else:
        need_of(job, in_sweep=False)


def new_record(folder: Path, spec: Spec | None) -> Record:
    """Also saves the spec."""
    if spec:
        # So that the copy names the same files wherever it is read from.
        spec = spec.replace(**{key: anchor_paths(getattr(spec, key), Path.cwd()) for key in PATH_KEYS})
        spec.save(folder / SPEC)
    return Record(created=time.time(), working_folder=str(Path.cwd()), settings=changed_keys(spec) if spec else {})


def dispatch(folder: Path, record: Record, job: Job) -> None:
    (folder / LOG).touch()
    record = replace(
        record,
        launched=time.time(),
        log_offset=(folder / LOG).stat().st_size,
        folder=str(folder),
        versions=_versions(),
        host=socket.gethostname(),
        supervisor={},
        slurm_job=0,
    )
    (start_through_slurm if job.through_slurm else start_supervised)(folder, record, job)


def release(folder: Path, keep_empty: bool) -> None:
    """Undo a launch that was refused. The folder was empty when it was claimed."""
    if not keep_empty:
        shutil.rmtree(folder, ignore_errors=True)
    for file in folder.glob("*"):
        file.unlink()


def read_script(path: Path) -> str:
    try:
        return path.read_text(encoding="utf-8-sig")
    except OSError as error:
        raise UserError(f"Cannot read the script {path}: {error.strerror}. Give the path of a Python file.") from None
    except UnicodeDecodeError:
        raise UserError(f"The script {path} is not in UTF-8. Save it as UTF-8 and try again.") from None


@cache
def _versions() -> dict[str, str]:
    versions = {"python": platform.python_version()}
    for library in LIBRARIES:
        with contextlib.suppress(metadata.PackageNotFoundError):
            versions[library] = metadata.version(library)
    return versions
