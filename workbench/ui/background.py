"""Work outside the kernel's main thread. Threads keep running while a cell is busy, which asyncio tasks do not.

Nothing here prints, because a thread's output appears under whichever cell ran last.
"""

import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import TypeVar

from ..errors import UserError

T = TypeVar("T")


def in_thread(work: Callable[[], T], on_error: Callable[[str], None]) -> Future[T]:
    """Run `work` in a daemon thread, which unlike an executor's thread never delays a kernel restart."""
    future: Future[T] = Future()

    def run() -> None:
        try:
            future.set_result(work())
        except Exception as error:  # The widget is the only place where the user can see an error.
            on_error(explain(error))
            future.set_exception(error)

    threading.Thread(target=run, name="workbench", daemon=True).start()
    return future


def explain(error: Exception) -> str:
    return str(error) if isinstance(error, UserError) else f"{type(error).__name__}: {error}"


class Poller:
    """Calls `refresh` every `interval` seconds for as long as it returns True. While idle it holds no thread."""

    def __init__(self, refresh: Callable[[], bool], interval: float, on_error: Callable[[str], None]) -> None:
        self._refresh = refresh
        self._interval = interval
        self._on_error = on_error
        self._lock = threading.Lock()
        self._woken = threading.Event()
        self._running = False

    def wake(self) -> None:
        with self._lock:
            self._woken.set()
            if not self._running:
                self._running = True
                in_thread(self._poll, self._on_error)

    def _poll(self) -> None:
        while True:
            self._woken.clear()
            try:
                again = self._refresh()
            except Exception as error:  # The widget is the only place where the user can see an error.
                self._on_error(explain(error))
                again = False
            with self._lock:
                if not again and not self._woken.is_set():
                    self._running = False
                    return
            self._woken.wait(self._interval)
