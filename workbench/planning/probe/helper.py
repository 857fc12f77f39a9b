"""A process for the look-ups that need torch, so that a notebook's kernel stays small and never starts CUDA."""

import os
import pickle
import pkgutil
import select
import subprocess
import sys
import threading
import traceback
from pathlib import Path
from typing import Any

from ...errors import UserError

# This is long enough to fill in a form; after that the helper gives its half gigabyte back.
IDLE_SECONDS = 120

_lock = threading.Lock()
_process: subprocess.Popen[bytes] | None = None


def call(function: str, *arguments: Any) -> Any:
    """Run `module:function` in the helper, with this process's working folder and environment."""
    global _process
    with _lock:
        for _ in range(2):  # The helper may be leaving for idleness just as it is asked.
            _process = _process or _start()
            assert _process.stdin and _process.stdout
            try:
                _process.stdin.write(pickle.dumps((function, arguments, Path.cwd(), dict(os.environ))))
                _process.stdin.flush()
                result, error = pickle.load(_process.stdout)
            except BaseException as fault:
                # After an interrupt too: its late answer would be taken for the next question's.
                _process.kill()
                _process.wait()
                _process = None
                if isinstance(fault, EOFError | OSError | pickle.UnpicklingError):
                    continue
                raise
            if error:
                raise error
            return result
    raise UserError("The process that inspects the model and the data died. Free some memory, and try again.")


def _start() -> subprocess.Popen[bytes]:
    package_home = str(Path(__file__).parents[3])
    code = f"import sys; sys.path.append({package_home!r}); from {__name__} import serve; serve()"
    pipe = subprocess.PIPE
    # -P: a user's own file named like a library, in the working folder, must not be imported in its place.
    return subprocess.Popen([sys.executable, "-P", "-c", code], stdin=pipe, stdout=pipe, stderr=subprocess.DEVNULL)


def serve() -> None:
    answers = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # Libraries print, and that must not mix with the answers.
    while select.select([sys.stdin], [], [], IDLE_SECONDS)[0]:
        try:
            function, arguments, folder, environment = pickle.load(sys.stdin.buffer)
        except EOFError:
            break
        os.chdir(folder)
        os.environ |= environment | {"CUDA_VISIBLE_DEVICES": ""}
        answer: tuple[Any, Exception | None]
        try:
            answer = (pkgutil.resolve_name(function)(*arguments), None)
        except UserError as error:
            answer = (None, UserError(str(error)))
        except Exception:
            answer = (None, RuntimeError(traceback.format_exc()))
        answers.write(pickle.dumps(answer))
        answers.flush()
    os._exit(0)  # A library's leftover threads must not keep an idle helper alive.
