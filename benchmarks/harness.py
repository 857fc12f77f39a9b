"""Runs a benchmark's cases side by side, and reports each result as soon as it is known."""

import argparse
import itertools
import json
import os
import shutil
import signal
import sys
import tempfile
import threading
import time
import traceback
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import ExitStack, contextmanager
from pathlib import Path
from queue import LifoQueue
from typing import Any

from machine import Machine
from workers import Worker, WorkerError

from workbench.hardware import GIB

Cases = dict[str, Callable[["Case"], None]]


def new_parser(description: str | None) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.RawDescriptionHelpFormatter)
    add = parser.add_argument
    add(
        "--data", type=lambda text: Path(text).resolve(), help="holds tinyshakespeare/, alpaca/, preference/ and pawsx/"
    )
    add("--tokenizer", type=name_or_path, default="HuggingFaceTB/SmolLM2-135M-Instruct", help="for alpaca")
    add("--models", type=Path, default=Path(tempfile.gettempdir(), "random-models"), help="keeps the random weights")
    add("--small", action="store_true", help="shrink everything, to try this command on a CPU")
    add("--set", action="append", default=[], metavar="KEY=VALUE", help="a key of every job")
    add("--out", type=Path, help="a file to which each result is appended, as a line of JSON")
    add("--timeout", type=float, default=240, help="the seconds that a run may take, not counting its waits")
    add("--deadline", type=float, help="the seconds after which whatever is left is given up")
    add("--jobs", type=int, default=max(os.cpu_count() or 1, 2), help="the cases that are under way at once")
    return parser


def name_or_path(text: str) -> str:
    return str(Path(text).resolve()) if Path(text).exists() else text


def gib(size: float | None) -> str:
    return "?" if size is None else f"{size / GIB:.2f}"


class Harness:
    def __init__(self, options: argparse.Namespace, scratch: Path) -> None:
        self.options, self.scratch, self.machine, self.began = options, scratch, Machine(), time.monotonic()
        self.failures: list[str] = []
        self.printing, self._locks, self._made = threading.Lock(), dict[str, threading.Lock](), dict[str, Any]()
        self.planners: LifoQueue[Worker | None] = LifoQueue()
        for _ in range(max(options.jobs * 2 // 3, 1)):
            self.planners.put(None)

    def report(self, name: str, line: str, /, **figures: Any) -> None:
        with self.printing:
            seconds = round(time.monotonic() - self.began)
            print(f"{seconds}s {name}: {line}", flush=True)
            if self.options.out:
                with self.options.out.open("a") as file:
                    print(json.dumps({"name": name, "at": seconds, **figures}, default=str), file=file)

    def fail(self, name: str, trace: str) -> None:
        cause = trace.strip().splitlines()[-1][:300]
        tail = "" if cause in self.failures else "\n" + trace[-1100:].rstrip()
        self.failures.append(cause)
        self.report(name, f"FAILED {tail or cause[:80]}", error=trace[-60000:])

    def once(self, key: str, make: Callable[[], Any]) -> Any:
        """What several cases need is made by the first, while the others wait."""
        with self._locks.setdefault(key, threading.Lock()):
            if key not in self._made:
                self._made[key] = make()
            return self._made[key]


class Case:
    """Its workers and its folder last as long as it does."""

    def __init__(self, harness: Harness, name: str, order: int, exits: ExitStack) -> None:
        self.harness, self.name, self.order, self.exits, self.machine = harness, name, order, exits, harness.machine
        self.folder, self.timeout = Path(tempfile.mkdtemp(dir=harness.scratch)), harness.options.timeout
        self.workers: list[Worker] = []
        exits.callback(shutil.rmtree, self.folder, ignore_errors=True)
        exits.callback(self.close_workers)

    def worker(self, *modules: str, **environment: str) -> Worker:
        self.workers.append(Worker(self.machine, self, self.folder, *modules, **environment))
        return self.workers[-1]

    def close_workers(self) -> None:
        for worker in self.workers:
            worker.close()

    @contextmanager
    def room(self, gpu: float, host: float, pausable: bool = True) -> Iterator[None]:
        """The workers end with it, since only that frees their memory."""
        with self.machine.room(self.order, gpu, host, pausable):
            try:
                yield
            finally:
                self.close_workers()

    def take_disk(self) -> None:
        """For a case that writes tens of GB. The next such case waits until this one's folder is gone."""
        self.machine.disk.acquire()
        self.exits.callback(self.machine.disk.release)
        self.exits.callback(shutil.rmtree, self.folder, ignore_errors=True)

    def prepare(self, function: str, *arguments: Any) -> Any:
        """Call a function that needs no GPU, in one of the workers that all cases share."""
        harness = self.harness
        planner = harness.planners.get() or Worker(self.machine, harness, harness.scratch, OMP_NUM_THREADS="1")
        try:
            result = planner.call(function, *arguments, seconds=self.timeout)
        except WorkerError:
            planner.close()
            harness.planners.put(None)
            raise
        harness.planners.put(planner)
        return result

    def report(self, line: str, /, **figures: Any) -> None:
        self.harness.report(self.name, line, **figures)


def chosen_names(parser: argparse.ArgumentParser, asked: list[str], known: Iterable[str]) -> list[str]:
    if unknown := set(asked) - set(known := list(known)):
        parser.error(f"There is no {', '.join(unknown)}. There are {', '.join(known)}.")
    return asked or known


def run_cases(options: argparse.Namespace, *lists: Cases) -> None:
    """Earlier cases get the machine first. Each list has --jobs of its cases under way."""
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(1))
    harness, orders = Harness(options, Path(tempfile.mkdtemp())), itertools.count()

    def run(name: str, function: Callable[[Case], None], order: int) -> None:
        with ExitStack() as exits:
            try:
                function(Case(harness, name, order, exits))
            except Exception as error:
                harness.fail(name, str(error) if isinstance(error, WorkerError) else traceback.format_exc())

    names: dict[Future[None], str] = {}
    try:
        for cases in lists:
            pool = ThreadPoolExecutor(options.jobs)
            names |= {pool.submit(run, name, function, next(orders)): name for name, function in cases.items()}
        if left := [names[future] for future in wait(names, options.deadline).not_done]:
            harness.fail("deadline", f"{len(left)} cases are left: {'; '.join(sorted(left))}")
    except BaseException:
        harness.fail("benchmark", traceback.format_exc())
    finally:
        harness.printing.acquire()  # The cases that are cut short have nothing to add.
        harness.machine.shut_down()
        shutil.rmtree(harness.scratch, ignore_errors=True)
        os._exit(bool(harness.failures))  # Threads may still be waiting for their turn.
