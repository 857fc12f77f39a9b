"""Carrying out the fix that a diagnosis offers."""

import os
import time
from pathlib import Path

import platformdirs

from ..errors import UserError
from ..spec import Spec
from .diagnosis import diagnose
from .folder import SPEC
from .launcher import launch
from .record import Record
from .resuming import resume
from .status import read_state


def apply_fix(folder: Path) -> Path:
    """Returns the folder of the run that goes on."""
    state = read_state(folder)
    fix = diagnose(folder, state.error).fix if state.status == "failed" else None
    if fix is None:
        raise UserError(f"{folder.name} has no fix to apply. `workbench resume` goes on with it as it is.")
    if fix.action == "relaunch":
        spec = spec_of(folder).replace(**fix.changes)
        # The failed run's copy stays where it is, and a script refuses a sync_path that holds a run.
        beside = spec.sync_path and f"{spec.sync_path.rstrip('/')}-{time.strftime('%Y%m%d-%H%M%S')}"
        return launch(spec.replace(sync_path=beside)).folder
    if fix.action == "unlock":
        _remove_build_locks(older_than=Record.read(folder).launched)
    return resume(folder, fix.changes)


def spec_of(folder: Path) -> Spec:
    """With what resumes have changed."""
    if not (folder / SPEC).is_file():
        raise UserError(f"{folder.name} was launched from a script, so it has no spec. Its script is in its folder.")
    return Spec.load(folder / SPEC).replace(**Record.read(folder).changes)


def _remove_build_locks(older_than: float) -> None:
    """One from before the launch has outlasted the hang time-out, so no build holds it."""
    root = Path(os.environ.get("TORCH_EXTENSIONS_DIR") or platformdirs.user_cache_path("torch_extensions"))
    try:
        for lock in root.glob("**/lock"):
            if lock.stat().st_mtime < older_than:
                lock.unlink()
    except OSError as error:
        raise UserError(f"Cannot remove the lock {error.filename}: {error.strerror}. Remove it by hand.") from None
