"""Writing a file that the user has named, without losing what was there."""

import contextlib
import glob
import hashlib
import itertools
import os
import shutil
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import platformdirs

from .errors import UserError


def own_cache() -> Path:
    return platformdirs.user_cache_path("training-workbench").resolve()


def refuse_input(output: Path, inputs: Any) -> None:
    """`inputs` are files, folders and globs, in any lists and dicts. Other texts among them name nothing."""
    if isinstance(inputs, dict | list):
        for one in inputs.values() if isinstance(inputs, dict) else inputs:
            refuse_input(output, one)
    elif isinstance(inputs, str | os.PathLike) and os.fspath(inputs) and output.is_file():
        location = os.path.expanduser(os.fspath(inputs).removeprefix("file://"))  # noqa: PTH111 - it never raises
        for found in [location] if os.path.exists(location) else glob.glob(location, recursive=True):  # noqa: PTH110, PTH207
            # A folder of data or of weights may also hold the scripts and the predictions that were made from it.
            is_inside = output.resolve().is_relative_to(Path(found).resolve()) and output.suffix != ".py"
            if output.samefile(found) or (is_inside and not _is_our_output(output)):
                raise UserError(f"This would overwrite {output}, which is an input of the job. Name another file.")


@contextlib.contextmanager
def writing(output: Path) -> Iterator[None]:
    """A file that is there, and is not as the workbench last wrote it, is first copied to NAME.bak."""
    try:
        copy = _keep_copy(output) if output.is_file() and output.stat().st_size and not _is_our_output(output) else None
        yield
    except OSError as error:
        raise UserError(f"Cannot write {output}: {error.strerror}. Choose another file.") from None
    if output.is_file():
        if copy and file_digest(copy) == file_digest(output):
            copy.unlink()
        elif copy:
            print(f"Note: {output} held something else, which is kept as {copy}.", file=sys.stderr)
        with contextlib.suppress(OSError):  # Without the record, the next write only makes a needless copy.
            _record_of(output).parent.mkdir(parents=True, exist_ok=True)
            _record_of(output).write_text(file_digest(output))


def _keep_copy(file: Path) -> Path:
    names = itertools.chain([f"{file.name}.bak"], (f"{file.name}.{number}.bak" for number in itertools.count(2)))
    copy = next(path for path in map(file.with_name, names) if not os.path.lexists(path))
    return Path(shutil.copy2(file, copy))


def _is_our_output(file: Path) -> bool:
    with contextlib.suppress(OSError):
        return _record_of(file).read_text() == file_digest(file)
    return False


def _record_of(file: Path) -> Path:
    return own_cache() / "outputs" / hashlib.sha256(os.fsencode(file.resolve())).hexdigest()[:32]


def file_digest(file: Path) -> str:
    with file.open("rb") as content:
        return hashlib.file_digest(content, "sha256").hexdigest()
