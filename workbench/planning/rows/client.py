"""Asks the helper for the check of a job's rows, and for pages of them."""

import hashlib
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from itertools import chain, count, islice, takewhile

from tqdm import tqdm

from ...models.facts import ModelFacts
from ...script.job import Job
from ...spec import Spec, group_of
from ..probe import helper
from ..probe.facts import ShownRow, TokenFacts
from ..probe.lookup import input_stamps

# It is told how far the check has come, and says whether to go on.
Watcher = Callable[[TokenFacts], bool]
RELEVANT_KEYS = {key for key in Spec.model_fields if group_of(key) == "Data"} | {"model", "tokenizer", "seed"}
# Most files are done within the first slice. The others are short, since the form's look-ups must wait for each.
FIRST_SECONDS, SLICE_SECONDS = 1.5, 0.4
PAGE_ROWS = 200
REMEMBERED = 32

_latest: dict[str, TokenFacts] = {}
_generation = 0


def forget() -> None:
    global _generation
    _generation += 1


@dataclass(frozen=True)
class JobRows:
    job: Job
    model: ModelFacts

    @cached_property
    def key(self) -> str:
        """The same for jobs whose rows and tokens are the same, whatever their other settings."""
        job, spec = self.job, self.job.spec
        facts = spec.model_dump(include=RELEVANT_KEYS), job.data, job.chat, job.revisions, self.model.vocabulary
        return hashlib.sha256(ascii((facts, input_stamps(spec), _generation)).encode()).hexdigest()

    def check(self, keep_going: Watcher) -> TokenFacts:
        """A check that is left unfinished goes on from there when it is next asked for."""
        facts = _latest.get(self.key) or self._advance(FIRST_SECONDS)
        while not facts.is_done and keep_going(facts):
            time.sleep(0.01)  # Or another thread might never get the helper.
            facts = self._advance(SLICE_SECONDS)
        return facts

    def _advance(self, seconds: float) -> TokenFacts:
        facts = helper.call(f"{__package__}.check:advance", self.key, self.job, self.model, seconds)
        for old in list(_latest)[:-REMEMBERED]:
            _latest.pop(old, None)
        _latest[self.key] = facts
        return facts

    def page(self, start: int, size: int) -> list[ShownRow]:
        return helper.call(f"{__package__}.pages:read_page", self.key, self.job, self.model, start, size)

    def trained(self, limit: int | None) -> Iterator[ShownRow]:
        """The rows that are trained on, in the file's order."""
        size = min(limit or PAGE_ROWS, PAGE_ROWS)
        rows = chain.from_iterable(takewhile(bool, (self.page(start, size) for start in count(0, size))))
        return islice((row for row in rows if row.examples and not row.is_held_out), limit)


@contextmanager
def progress_bar() -> Iterator[Watcher]:
    """It appears only for a long check. A thread shows none, since its output would go under some other cell."""
    is_hidden = threading.current_thread() is not threading.main_thread()
    with tqdm(desc="Checking every row", unit=" rows", delay=1, mininterval=1, leave=False, disable=is_hidden) as bar:

        def show(facts: TokenFacts) -> bool:
            bar.total = facts.rows_to_read
            bar.update(facts.rows_read - bar.n)
            return True

        yield show
