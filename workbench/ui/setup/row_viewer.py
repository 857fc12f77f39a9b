"""The Set up tab's viewer, which pages through the training rows as the model gets them."""

import threading
from collections.abc import Callable
from functools import lru_cache, partial
from pathlib import PurePath
from typing import Any

from ...errors import UserError
from ...planning.plan import Plan
from ...planning.probe.facts import ShownRow, TokenFacts
from ...planning.rows.client import JobRows
from ...planning.rows.findings import KINDS
from ..background import in_thread

PAGE_ROWS = 10  # To reach a page, the helper may have to read the file up to it.


class RowViewer:
    def __init__(self, draw: Callable[[dict[str, Any]], None], on_error: Callable[[str], None]) -> None:
        self._draw, self._on_error, self._lock = draw, on_error, threading.RLock()
        self._rows: JobRows | None = None
        self._tokens: TokenFacts | None = None
        self._page: Callable[[int], list[ShownRow]]
        self._index = self._request = 0

    def open(self, plan: Plan) -> None:
        """It stays at its row, so that the effect of a changed setting shows there."""
        with self._lock:
            old, rows = self._rows, plan.rows
            if rows and not (old and old.key == rows.key):
                self._page = lru_cache(maxsize=20)(partial(rows.page, size=PAGE_ROWS))
            is_same_file = old and rows and old.job.data.train.location == rows.job.data.train.location
            self._rows, self._tokens = rows, plan.tokens
            self.show(self._index if is_same_file else 0)

    def show(self, index: int) -> None:
        with self._lock:
            self._request += 1
            if self._rows and self._tokens and self._tokens.rows:
                self._index = max(0, min(index, self._tokens.rows - 1))
                in_thread(partial(self._fetch, self._request, self._page, self._tokens, self._index), self._on_error)
            else:
                self._draw({})

    def _fetch(self, request: int, page: Callable[[int], list[ShownRow]], tokens: TokenFacts, index: int) -> None:
        try:
            view = _row_view(page(index - index % PAGE_ROWS)[index % PAGE_ROWS], tokens, index)
        except UserError as error:
            view = {"place": str(error), "tags": [], "examples": []}
        odd = [{"title": KINDS[kind].title, **vars(tokens.odd[kind])} for kind in KINDS if kind in tokens.odd]
        with self._lock:
            if request == self._request:
                self._draw(view | {"request": request, "index": index, "rows": tokens.rows, "odd": odd})


def _row_view(row: ShownRow, tokens: TokenFacts, index: int) -> dict[str, Any]:
    # Only the check of the whole file knows which rows are repeated.
    repeats = [kind for kind, odd in tokens.odd.items() if kind in ("duplicate", "leaked") and index in odd.rows]
    faults = [*row.faults, *((kind, "") for kind in repeats)]
    tags = [KINDS[kind].title + f": {detail}" * (bool(detail) and kind != "other_prompt") for kind, detail in faults]
    return {
        "place": PurePath(row.place).name,
        "tags": ["Held out for validation"] * row.is_held_out + tags,
        "examples": [{key: getattr(example, key) for key in ("spans", "tokens", "answer")} for example in row.examples],
    }
