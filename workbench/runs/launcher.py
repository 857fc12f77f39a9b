"""Starting a run that outlives its caller."""

import contextlib
import os
import platform
import socket
import subprocess
import sys
import time
from importlib import metadata
from pathlib import Path, PurePath

import psutil

from .. import hardware
from ..errors import UserError
from ..spec import PATH_KEYS, Spec, SpecLike, anchor_paths, as_spec
from .folder import FORMAT, LOG, RECORD, SCRIPT, SPEC, claim, write_json
from .processes import identify
from .run import Run
from .script_config import config_defaults, world_size

LIBRARIES = (
    "training-workbench",
    "torch",
    "lightning",
    "transformers",
    "datasets",
    "peft",
    "deepspeed",
    "bitsandbytes",
)

# Jupyter ends a kernel together with its process group and all its descendants. The supervisor is started by a
# go-between that exits at once, so it is in neither.
GO_BETWEEN = """
import subprocess, sys
print(subprocess.Popen(sys.argv[1:], stdout=sys.stderr, start_new_session=True).pid)
"""


def launch(spec_or_script: SpecLike, out: str | os.PathLike[str] | None = None) -> Run:
    """Start training in the background, and return at once.

    Takes a `Spec`, a dict of its keys, or the path of a TOML spec or of a script. The run gets a new folder under
    `./runs` (or `$WORKBENCH_RUNS`) unless `out` names a new or empty one.
    """
    if is_script(spec_or_script):
        assert isinstance(spec_or_script, str | os.PathLike)
        return start(_read_script(Path(spec_or_script)), out=out, label=Path(spec_or_script).stem)

    from ..planning import plan  # Listing runs and supervising one should not pay for this import.

    spec = as_spec(spec_or_script)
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
) -> Run:
    """Run exactly this text. `spec` is what it was generated from, and None for a script that someone has edited."""
    defaults = config_defaults(script)
    ranks = world_size(defaults)
    model = defaults.get("model")
    folder = claim(out, PurePath(model).name if isinstance(model, str) else label)
    (folder / SCRIPT).write_text(script, encoding="utf-8")
    if spec:
        # So that the copy names the same files wherever it is read from.
        spec.replace(**{key: anchor_paths(getattr(spec, key), Path.cwd()) for key in PATH_KEYS}).save(folder / SPEC)

    arguments = [f"--nproc-per-node={ranks}", str(folder / SCRIPT), "--out", str(folder)]
    record = {
        "format": FORMAT,
        "created": time.time(),
        "command": ["torchrun", *arguments],
        "working_folder": str(Path.cwd()),
        "versions": _versions(),
        "predicted_memory": predicted_memory,
        "host": socket.gethostname(),
        "supervisor": _start_supervisor(folder, ranks, arguments),
    }
    write_json(folder / RECORD, record)
    return Run(folder)


def _read_script(path: Path) -> str:
    try:
        return path.read_text(encoding="utf-8-sig")
    except OSError as error:
        raise UserError(f"Cannot read the script {path}: {error.strerror}. Give the path of a Python file.") from None
    except UnicodeDecodeError:
        raise UserError(f"The script {path} is not in UTF-8. Save it as UTF-8 and try again.") from None


def _start_supervisor(folder: Path, ranks: int, arguments: list[str]) -> dict[str, float] | None:
    here = Path(__file__).absolute()
    torchrun = [sys.executable, "-P", str(here.with_name("torchrun.py")), *arguments]
    supervisor = [sys.executable, "-m", "workbench.runs.supervisor", str(folder), str(Path.cwd()), str(ranks)]
    with (folder / LOG).open("ab") as log:
        pid = subprocess.check_output(
            [sys.executable, "-I", "-S", "-c", GO_BETWEEN, *supervisor, *torchrun],
            stdin=subprocess.DEVNULL,
            stderr=log,
            env=run_environment(ranks),
            cwd=here.parents[2],  # Where `-m` finds this very package, and no file of the user's can shadow a module.
        )
    try:
        return identify(psutil.Process(int(pid)))
    except psutil.NoSuchProcess:
        return None  # The log says why, and the run reads as failed.


def run_environment(ranks: int) -> dict[str, str]:
    loopback = "lo" if psutil.LINUX else "lo0"
    machine = hardware.detect()
    return {
        "OMP_NUM_THREADS": str(max(machine.cores // ranks, 1)),
        # Threads that spin while they wait make a CPU run several times slower once a browser shares its cores.
        **({} if machine.gpus else {"OMP_WAIT_POLICY": "PASSIVE"}),
        **os.environ,
        # DeepSpeed builds its kernels with ninja, which lies beside the interpreter.
        "PATH": os.pathsep.join([str(Path(sys.executable).parent), os.environ.get("PATH", os.defpath)]),
        "CUDA_DEVICE_ORDER": "PCI_BUS_ID",
        "PYTHONUNBUFFERED": "1",
        "GLOO_SOCKET_IFNAME": loopback,
        "NCCL_SOCKET_IFNAME": loopback,
    }


def _versions() -> dict[str, str]:
    versions = {"python": platform.python_version()}
    for library in LIBRARIES:
        with contextlib.suppress(metadata.PackageNotFoundError):
            versions[library] = metadata.version(library)
    return versions
