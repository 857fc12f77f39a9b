"""Signals that ask for a checkpoint, or for a stop with one."""

import signal

SAVE = 1
STOP = 2
requests: list[int] = []


def listen(request: int, *names: str) -> None:
    for name in names:
        if hasattr(signal, name):
            signal.signal(getattr(signal, name), lambda *_: requests.append(request))


def take_request() -> int:
    """The strongest since the last call, or 0."""
    return max((requests.pop() for _ in range(len(requests))), default=0)
