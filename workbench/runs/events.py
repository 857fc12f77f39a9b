"""Reading events.jsonl while it is being written."""

import json
import os
import time
from collections import deque
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

Event = dict[str, Any]

# A run's `start` is within this many bytes of the file's head, and its last step and `end` within as many of its tail.
EDGE = 1 << 16


class EventReader:
    """Each `read` yields the events that are new since the last, and leaves a half-written line for the next."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._offset = 0

    def read(self) -> Iterator[Event]:
        try:
            with self._path.open("rb") as file:
                file.seek(self._offset)
                for line in file:
                    if not line.endswith(b"\n"):
                        return
                    self._offset += len(line)
                    if event := _parse(line):
                        yield event
        except OSError:
            return


def _parse(line: bytes) -> Event | None:
    try:
        event = json.loads(line)
    except (ValueError, RecursionError):
        return None
    if not isinstance(event, dict) or not isinstance(event.get("event"), str):
        return None
    return event if event["event"] not in ("step", "eval") or isinstance(event.get("step"), int) else None


def append(path: Path, kind: str, **values: Any) -> None:
    with path.open("a+b") as file:
        file.seek(max(file.tell() - 1, 0))
        was_cut = file.read(1) not in (b"", b"\n")  # A killed writer may have left half a line.
        file.write(b"\n" * was_cut + json.dumps({"event": kind, "time": time.time(), **values}).encode() + b"\n")


def number(value: Any) -> float | None:
    """An edited script may write anything, so whatever is shown as a number passes through here."""
    is_number = isinstance(value, int | float) and abs(value) < 1e300  # NaN fails the comparison too.
    return value if is_number else None


def scores(evaluation: Event) -> dict[str, float]:
    bookkeeping = ("event", "time", "step", "split", "rows")
    return {key: value for key, value in evaluation.items() if key not in bookkeeping and number(value) is not None}


@dataclass
class Progress:
    """What the events so far add up to. It stays small however many steps there are."""

    start: Event = field(default_factory=dict)
    end: Event = field(default_factory=dict)
    phase: str = ""
    notes: list[str] = field(default_factory=list)
    evaluations: list[Event] = field(default_factory=list)
    recent_steps: deque[Event] = field(default_factory=lambda: deque(maxlen=200))

    def add(self, event: Event) -> None:
        match event["event"]:
            case "step":
                self.recent_steps.append(event)
                self.phase = ""
            case "phase":
                self.phase = str(event.get("message", ""))
            case "note":
                self.notes.append(str(event.get("message", "")))
            case "eval":
                self.evaluations.append(event)
            case "start":
                self.start, self.end = event, {}
            case "end":
                self.end, self.phase = event, ""

    @property
    def latest(self) -> Event:
        return self.recent_steps[-1] if self.recent_steps else {}

    @property
    def step(self) -> int:
        return self.latest.get("step", 0)

    @property
    def total_steps(self) -> int | None:
        total = number(self.start.get("total_steps"))
        return int(total) if total and total > 0 else None

    @property
    def seconds_left(self) -> float | None:
        """At the recent pace by the clock, which takes in validations and leaves out the first step's compiling."""
        if not self.total_steps or not self.recent_steps:
            return None
        first, last = self.recent_steps[0], self.recent_steps[-1]
        began, now = number(first.get("time")), number(last.get("time"))
        if began is None or now is None or last["step"] <= first["step"]:
            return None
        return max(self.total_steps - last["step"], 0) * (now - began) / (last["step"] - first["step"])


def glance(path: Path) -> Progress:
    """The start, the last step and what followed it, at a cost that does not grow with the file."""
    progress = Progress()
    try:
        with path.open("rb") as file:
            head = file.read(EDGE)
            file.seek(max(file.seek(0, os.SEEK_END) - EDGE, 0))
            tail = file.read(EDGE)
    except OSError:
        return progress
    progress.start = next((event for event in _parsed(head.splitlines()) if event["event"] == "start"), {})
    closing = []
    for event in _parsed(reversed(tail.splitlines())):
        closing.append(event)
        if event["event"] == "step":
            break
    for event in reversed(closing):
        progress.add(event)
    return progress


def _parsed(lines: Iterable[bytes]) -> Iterator[Event]:
    return filter(None, map(_parse, lines))
