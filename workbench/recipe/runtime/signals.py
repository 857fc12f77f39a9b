"""Signals that ask for a checkpoint or a stop, and the heartbeat that the watchdog waits for."""

import signal
from threading import Event

SAVE = 1
STOP = 2
requests: list[int] = []
heartbeat = Event()  # Whatever makes progress sets it, and the watchdog clears it.


def listen(request: int, *names: str) -> None:
    for name in names:
        if hasattr(signal, name):
            signal.signal(getattr(signal, name), lambda *_: requests.append(request))


def take_request() -> int:
    """The strongest request since the last call, or 0."""
    return max((requests.pop() for _ in range(len(requests))), default=0)
