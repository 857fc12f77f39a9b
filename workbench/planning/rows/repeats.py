"""Finds rows that occur twice. Their hashes are kept in a temporary database, so memory stays flat."""

import hashlib
import sqlite3
from collections.abc import Iterator
from typing import Any


def _digest(values: dict[str, Any]) -> bytes:
    """A column that is empty counts as one that is absent, since the splits need not have the same ones."""
    filled = sorted(item for item in values.items() if item[1] not in ("", "[]"))
    return hashlib.blake2b(ascii(filled).encode(), digest_size=12).digest()


class Repeats:
    def __init__(self, target: str | None, some_lack_target: bool) -> None:
        self._target, self._some_lack_target = target, some_lack_target
        self._database = sqlite3.connect("")  # With no name, it is on disk and goes when it is closed.
        self._database.executescript(
            "PRAGMA journal_mode = OFF; PRAGMA cache_size = -32000;"
            "CREATE TABLE seen (digest PRIMARY KEY, row) WITHOUT ROWID; CREATE TABLE scored (split, place, digest);"
        )

    def add_training_row(self, index: int, values: dict[str, Any], is_held_out: bool) -> bool:
        """Whether an earlier row is the same. `seen` keeps the first copy that is trained on."""
        digest, row, execute = _digest(values), None if is_held_out else index, self._database.execute
        is_repeat = not execute("INSERT OR IGNORE INTO seen VALUES (?, ?)", (digest, row)).rowcount
        if is_repeat:
            execute("UPDATE seen SET row = ? WHERE digest = ? AND row IS NULL", (row, digest))
        if self._some_lack_target and row is not None:
            execute("INSERT OR IGNORE INTO seen VALUES (?, ?)", (self._input_digest(values), row))
        return is_repeat

    def _input_digest(self, values: dict[str, Any]) -> bytes:
        return _digest({name: value for name, value in values.items() if name != self._target}) + b"input"

    def add_scored_row(self, split: str, place: str, values: dict[str, Any]) -> None:
        digest = self._input_digest(values) if self._target and self._target not in values else _digest(values)
        self._database.execute("INSERT INTO scored VALUES (?, ?, ?)", (split, place, digest))

    def leaks(self) -> Iterator[tuple[str, str, int]]:
        """The split and the place of each scored row that is also trained on, and the index of the training row."""
        joined = "scored CROSS JOIN seen USING (digest) WHERE row IS NOT NULL"
        yield from self._database.execute(f"SELECT split, place, row FROM {joined} ORDER BY scored.rowid")
        self._database.close()
