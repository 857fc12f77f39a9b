"""One GPU and its host, shared by cases that run side by side and are alone only while they are timed."""

import os
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from signal import SIGCONT, SIGKILL, SIGSTOP

import psutil

from workbench.hardware import GIB, detect

SPARE_GPU, SPARE_HOST = GIB, 0.15  # The host's share is for the workers that plan, import or wait.


@dataclass(eq=False)
class Claim:
    order: int
    gpu: float
    host: float
    pausable: bool  # A paused rank's peer would spin in an NCCL kernel, and take half of the GPU's time.


def signal_group(group: int, number: int) -> None:
    """The leader's descendants too, since torchrun puts each rank in a group of its own."""
    descendants = []
    with suppress(psutil.NoSuchProcess):
        descendants = psutil.Process(group).children(recursive=True)
    with suppress(ProcessLookupError):
        os.killpg(group, number)
    for process in descendants:
        with suppress(psutil.NoSuchProcess):
            process.send_signal(number)


class Machine:
    def __init__(self) -> None:
        self.hardware = detect()
        self.gpu = self.hardware.gpus[0].memory - SPARE_GPU if self.hardware.gpus else 0
        self.host = (self.hardware.memory or 0) * (1 - SPARE_HOST)
        self.disk = threading.Lock()
        self.groups: dict[int, object] = {}  # Each worker's process group, and the case that it works for.
        self._changed = threading.Condition()
        self._waiting: list[Claim] = []
        self._granted: list[Claim] = []
        self._alone: object = None
        self._alone_since = 0.0
        self._alone_for: dict[object, float] = {}

    def _fits(self, claims: list[Claim]) -> bool:
        return sum(claim.gpu for claim in claims) <= self.gpu and sum(claim.host for claim in claims) <= self.host

    def _may_start(self, claim: Claim) -> bool:
        """A case may pass the first one that waits only if that will not have to wait for it."""
        first = min(self._waiting, key=lambda other: other.order)
        passing = [other for other in self._granted if other.order > first.order]
        return self._fits([*self._granted, claim]) and (claim is first or self._fits([*passing, claim, first]))

    @contextmanager
    def room(self, order: int, gpu: float, host: float, pausable: bool = True) -> Iterator[None]:
        """Wait until so many bytes are unclaimed. Who asks for more than there is gets it all."""
        claim = Claim(order, min(gpu, self.gpu), min(host, self.host), pausable)
        with self._changed:
            self._waiting.append(claim)
            self._changed.wait_for(lambda: not self._alone and self._may_start(claim))
            self._waiting.remove(claim)
            self._granted.append(claim)
            self._changed.notify_all()
        try:
            yield
        finally:
            with self._changed:
                self._granted.remove(claim)
                self._changed.notify_all()

    def admit(self, group: int, owner: object) -> None:
        with self._changed:
            self.groups[group] = owner
            signal_group(group, SIGSTOP if self._alone and self._alone is not owner else SIGCONT)

    def pause_others(self, owner: object) -> None:
        with self._changed:
            self._changed.wait_for(lambda: self._alone in (None, owner) and all(one.pausable for one in self._granted))
            if not self._alone:
                self._alone, self._alone_since = owner, time.monotonic()
            for group, other in list(self.groups.items()):
                signal_group(group, SIGCONT if other is owner else SIGSTOP)
        time.sleep(0.3)  # The kernels that they have queued still run.

    def resume_others(self, owner: object) -> None:
        with self._changed:
            if self._alone is owner:
                self._alone_for[owner] = self._alone_for.get(owner, 0) + time.monotonic() - self._alone_since
                self._alone = None
                for group in list(self.groups):
                    signal_group(group, SIGCONT)
                self._changed.notify_all()

    def clock(self, owner: object) -> float:
        """Seconds that stand still while this case is paused."""
        with self._changed:
            now = self._alone_since if self._alone and self._alone is not owner else time.monotonic()
            return now - sum(seconds for other, seconds in self._alone_for.items() if other is not owner)

    def shut_down(self) -> None:
        self._changed.acquire()  # For good: a worker that starts after this is given no work.
        for group in list(self.groups):
            signal_group(group, SIGKILL)
