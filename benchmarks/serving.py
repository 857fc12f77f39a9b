"""What runs in a worker process: it calls the functions that the benchmark sends, and can ask to run alone."""

import faulthandler
import importlib
import os
import pkgutil
import signal
import sys
import threading
import traceback
from multiprocessing.connection import Connection
from typing import Any

benchmark: Connection | None = None
_speaking = threading.Lock()  # A checkpoint is written, and may be reported, by a thread of its own.


def tell(kind: str, value: Any = None) -> None:
    """Returns once the benchmark has acted on it. `alone` pauses all other workers, and `shared` lets them go on."""
    if benchmark:
        with _speaking:
            benchmark.send((kind, value))
            benchmark.recv()


def serve(descriptor: str, *modules: str) -> None:
    global benchmark
    benchmark = Connection(int(descriptor))
    faulthandler.register(signal.SIGQUIT, all_threads=False)
    try:
        for module in modules:
            importlib.import_module(module)
        while True:
            function, arguments = benchmark.recv()
            try:
                benchmark.send(("returned", pkgutil.resolve_name(function)(*arguments)))
            except Exception:
                benchmark.send(("raised", traceback.format_exc()))
    except EOFError:
        os._exit(0)


if __name__ == "__main__":
    importlib.import_module("serving").serve(*sys.argv[1:])  # The functions import this module by its name.
