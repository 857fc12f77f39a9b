"""The processes that do a case's work, and the host memory that they take."""

import os
import re
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import suppress
from multiprocessing import Pipe
from pathlib import Path
from typing import Any

from machine import Machine, signal_group

SAMPLE_SECONDS = 0.05
KINDS_OF_MEMORY = {"unmapped": ("RssAnon", "RssShmem"), "resident": ("VmHWM",)}  # Pinned memory is in both.


class WorkerError(Exception):
    pass


class Worker:
    """It imports `modules` at once, and then waits for a call. Its compile cache starts empty unless one is given."""

    def __init__(self, machine: Machine, owner: object, scratch: Path, *modules: str, **environment: str) -> None:
        self.machine, self.owner, self.folder = machine, owner, Path(tempfile.mkdtemp(dir=scratch))
        self.peaks = dict.fromkeys(KINDS_OF_MEMORY, 0)
        caches = ("TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR", "HF_DATASETS_CACHE")
        cache, python = environment.pop("cache", self.folder), environment.pop("python", sys.executable)
        self.connection, theirs = Pipe()
        with theirs, (self.folder / "log").open("w") as log:
            self.process = subprocess.Popen(
                [python, "-u", str(Path(__file__).with_name("serving.py")), str(theirs.fileno()), *modules],
                env=os.environ | {name: str(Path(cache, name)) for name in caches} | environment, cwd=self.folder,
                stdin=subprocess.DEVNULL, stdout=log, stderr=log, pass_fds=[theirs.fileno()], process_group=0,
            )  # fmt: skip
        machine.admit(self.process.pid, owner)

    def call(self, function: str, *arguments: Any, seconds: float, **handlers: Callable[[Any], object]) -> Any:
        """Run `module:function`. The handlers take what it tells on the way, by its kind."""
        handlers["alone"] = lambda _: self.machine.pause_others(self.owner)
        handlers["shared"] = lambda _: self.machine.resume_others(self.owner)
        limit = self.machine.clock(self.owner) + seconds
        try:
            self.connection.send((function, arguments))
            while self.machine.clock(self.owner) < limit:
                self._sample_memory()
                if self.connection.poll(SAMPLE_SECONDS):
                    kind, value = self.connection.recv()
                    if kind == "returned":
                        return value
                    if kind == "raised":
                        raise WorkerError(value)
                    handlers[kind](value)
                    self.connection.send(None)
                elif self.process.poll() is not None:  # Its children may keep the connection open.
                    raise EOFError
        except (EOFError, ConnectionError):
            raise WorkerError(f"{self._log()}\nThe worker ended with status {self.process.poll()}.") from None
        self.process.send_signal(signal.SIGQUIT)  # It prints where it is.
        time.sleep(0.5)
        before, _, stack = self._log().rpartition("(most recent call first)")
        raise WorkerError(f"{before}{stack[:800]}\nIt took more than {seconds:.0f} s.")

    def _log(self) -> str:
        return (self.folder / "log").read_text(errors="replace")

    def _sample_memory(self) -> None:
        with suppress(OSError):
            status = dict(re.findall(r"(\w+):\s+(\d+) kB", Path(f"/proc/{self.process.pid}/status").read_text()))
            for kind, keys in KINDS_OF_MEMORY.items():
                self.peaks[kind] = max(self.peaks[kind], 1024 * sum(int(status.get(key, 0)) for key in keys))

    def close(self) -> None:
        if self.machine.groups.pop(self.process.pid, None) is not None:
            signal_group(self.process.pid, signal.SIGKILL)
            self.process.wait()
        self.machine.resume_others(self.owner)
