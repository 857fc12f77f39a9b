"""Ends a run that hangs, or in which another rank has failed."""

import faulthandler
import json
import os
import sys
import threading
import time
import traceback
import uuid
from datetime import timedelta
from typing import Any

import psutil
import torch.distributed as dist
from lightning.fabric import Fabric

from ..choices import chosen
from ..job.config import Config
from .signals import heartbeat
from .sync import sync_events
from .telemetry.events import EventLog


class Watchdog(threading.Thread):
    """Each rank has one. They talk through the launcher's store, which works while ranks are stuck in a collective."""

    def __init__(self, cfg: Config, fabric: Fabric, events: EventLog) -> None:
        super().__init__(daemon=True)
        self.cfg, self.fabric, self.events, self.done = cfg, fabric, events, threading.Event()
        assert dist.group.WORLD
        shared: Any = dist.group.WORLD.get_group_store()
        connection = shared.clone()  # The main thread's may be blocked in a wait.
        self.store: dist.Store = dist.PrefixStore(fabric.broadcast(uuid.uuid4().hex), connection)
        self.store.set_timeout(timedelta(seconds=10))
        self.start()

    def ask(self, method: str, *arguments: object) -> Any:
        try:
            return getattr(self.store, method)(*arguments)
        except RuntimeError:  # The launcher is gone, so each rank is on its own.
            self.store = dist.HashStore()
            return getattr(self.store, method)(*arguments)

    def run(self) -> None:
        counters = getattr(psutil.Process(), "io_counters", tuple)
        beats, moved, idle = 0, 0, 0.0
        while not self.done.wait(0.5):
            # Progress on any rank counts, and so does the disk's while rank 0 alone writes the model.
            before, moved = (beats, moved), sum(counters())
            busy = heartbeat.is_set() or (beats > 0 and moved - before[1] > 2**20)
            if busy:
                heartbeat.clear()
            beats = self.ask("add", "beats", int(busy))
            idle = idle + 0.5 if 0 < beats == before[0] else 0
            if beats:  # This thread cannot run while a stuck call holds the interpreter's lock. faulthandler's can.
                faulthandler.dump_traceback_later(self.cfg.hang_timeout + 30, exit=True, file=2)
            if idle >= self.cfg.hang_timeout or self.ask("check", ["failure"]):
                self.abort()
        faulthandler.cancel_dump_traceback_later()

    def abort(self) -> None:
        fix = "The ranks' stacks are in stacks/. If one micro-batch can take that long, raise hang_timeout."
        hang = f"HangError: No progress for {self.cfg.hang_timeout:g} seconds after step {self.events.step}. {fix}"
        self.fail(hang, hang + "\n")
        if not self.done.wait(2):  # This rank may be about to meet the same error, and leave in good order.
            if chosen.sync:
                sync_events(timeout=15)
            for child in psutil.Process().children():  # Without torchrun, these are the other ranks.
                child.kill()
            os._exit(1)

    def fail(self, error: str, trace: str) -> None:
        """Only the first rank to fail is heard, on every node: the others then fail merely for its absence."""
        error, trace = json.loads(self.ask("compare_set", "failure", "", json.dumps([error, trace])))
        self.events.fail(error, trace, self.gather_stacks() if error.startswith("HangError") else [])

    def gather_stacks(self) -> list[str]:
        frames, keys = sys._current_frames(), [f"stack-{rank}" for rank in range(self.fabric.world_size)]
        threads = [thread for thread in threading.enumerate() if thread is not self and thread.ident in frames]
        stacks = [f"{one.name}:\n" + "".join(traceback.format_stack(frames[one.ident or 0])) for one in threads]
        self.ask("compare_set", keys[self.fabric.global_rank], "", "\n".join(stacks))
        deadline = time.monotonic() + 5
        while not self.ask("check", keys) and time.monotonic() < deadline:
            time.sleep(0.1)
        silent = "This rank did not answer: it is stopped, or stuck in a call that holds the interpreter's lock.\n"
        return [self.ask("compare_set", key, "", silent).decode() for key in keys]

    def close(self) -> None:
        self.done.set()
        self.join()
