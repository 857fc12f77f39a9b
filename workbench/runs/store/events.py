"""Reading events.jsonl while it is being written."""

import json
import os
import time
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, BinaryIO

from .event_keys import EVAL_KEYS
from .folder import open_to_read
from .skimming import lines_worth_plotting

Event = dict[str, Any]

# A reader that is allowed to skim does so when more than SKIM_ABOVE bytes are unread. It splits them into about CHUNKS
# chunks, and reads the last UNSKIMMED_END bytes in full.
SKIM_ABOVE = 1 << 22
CHUNKS = 1000
UNSKIMMED_END = 1 << 16


class EventReader:
    """Each `read` yields the events that are new since the last one, and leaves a half-written line for the next.

    With `skim`, a long backlog yields only the step events that a plot would show, and all events of other kinds.
    """

    def __init__(self, path: Path, skim: bool = False) -> None:
        self._path = path
        self._skim = skim
        self._offset = 0
        self._last_read = b""

    def read(self) -> Iterator[Event]:
        try:
            with open_to_read(self._path) as file:
                size = file.seek(0, os.SEEK_END)
                self._find_place(file)
                if self._skim and size - self._offset > SKIM_ABOVE:
                    yield from self._skimmed(file, size)
                while self._offset < size and (line := file.readline()).endswith(b"\n"):
                    self._advance(line)
                    if event := parse(line):
                        yield event
        except OSError:
            return

    def _find_place(self, file: BinaryIO) -> None:
        """Start over if the file was replaced, as a resume on another machine may do to the copy in `sync_path`."""
        file.seek(self._offset - len(self._last_read))
        if file.read(len(self._last_read)) != self._last_read:
            self._offset, self._last_read = file.seek(0), b""

    def _skimmed(self, file: BinaryIO, size: int) -> Iterator[Event]:
        chunk_size = (size - self._offset) // CHUNKS
        while size - self._offset > chunk_size + UNSKIMMED_END:
            lines = file.read(chunk_size) + file.readline()
            if not lines.endswith(b"\n"):
                file.seek(self._offset)
                return
            self._advance(lines)
            yield from parsed(lines_worth_plotting(lines))

    def _advance(self, lines: bytes) -> None:
        self._offset += len(lines)
        self._last_read = lines[-256:]


def parse(line: bytes) -> Event | None:
    try:
        event = json.loads(line)
    except (ValueError, RecursionError):
        # A complete event may have been appended to the partial line that a killed writer left.
        return parse(line[last:]) if (last := line.rfind(b'{"event"')) > 0 else None
    if not isinstance(event, dict) or not isinstance(event.get("event"), str):
        return None
    return event if event["event"] not in ("step", "eval") or step_of(event) is not None else None


def parsed(lines: Iterable[bytes]) -> Iterator[Event]:
    return filter(None, map(parse, lines))


def step_of(event: Event) -> int | None:
    step = event.get("step")
    return step if type(step) is int and 0 <= step < 2**53 else None


def drop_after(events: list[Event], step: int) -> None:
    while events and events[-1]["step"] > step:
        events.pop()


def append(path: Path, kind: str, **values: Any) -> None:
    with path.open("a+b") as file:
        file.seek(max(file.tell() - 1, 0))
        was_cut = file.read(1) not in (b"", b"\n")  # A killed writer may have left half a line.
        file.write(b"\n" * was_cut + json.dumps({"event": kind, "time": time.time(), **values}).encode() + b"\n")


def number(value: Any) -> float | None:
    """The value if it is a finite number, or else None. An edited script may write anything into an event."""
    is_number = isinstance(value, int | float) and abs(value) < 1e300  # NaN fails the comparison too.
    return value if is_number else None


def scores(evaluation: Event) -> dict[str, float]:
    return {key: value for key, value in evaluation.items() if key not in EVAL_KEYS and number(value) is not None}
