"""Runs in the helper. It checks every row of every split, a slice of time at each call."""

import time
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field

from ...data.scan import Places
from ...errors import UserError, gist
from ...models.facts import ModelFacts
from ...script.job import Job
from ..probe.facts import OddRows, TokenFacts
from ..problems import Problem
from .encoder import STREAMED_ROWS, Row
from .findings import KINDS
from .pairs import encoder_for
from .repeats import Repeats

SAMPLE_ROWS = 2000  # The lengths of this many rows, spread over the file, stand for all.
ODD_ROWS = 1000  # Of each kind, the viewer can jump to this many.
DETAILS = 4
REMEMBERED = 4
TRAINING, HELD_OUT = "training", "held-out"


@dataclass
class Finding:
    places: Places = field(default_factory=Places)
    details: dict[str, None] = field(default_factory=dict)
    rows: list[int] = field(default_factory=list)  # Indices in the training file.

    def add(self, place: str, details: list[str], row: int | None) -> None:
        self.places.add(place)
        self.details |= dict.fromkeys(details if len(self.details) < DETAILS else [])
        if row is not None and len(self.rows) < ODD_ROWS:
            self.rows.append(row)


class Check:
    def __init__(self, job: Job, model: ModelFacts) -> None:
        data = job.data
        self.job, self.encoder, self.positions = job, encoder_for(job, model), model.architecture.max_positions
        self.splits = {TRAINING: data.train} | ({"validation": data.validation} if data.validation else {})
        self.splits |= {name if name == "test" else f"{name} test": split for name, split in data.tests.items()}
        self.findings: dict[tuple[str, str], Finding] = defaultdict(Finding)  # By split and kind.
        self.rows, self.examples, self.uncut = Counter[str](), Counter[str](), Counter[str]()
        self.lengths: list[int] = []
        self.example_lengths: list[int] = []
        self.sides: list[tuple[int, int]] = []
        self.longest = [0, 0]
        self.failure: str | None = None
        self.steps: Iterator[None] | None = self._check()

    def _check(self) -> Iterator[None]:
        data, held_out = self.job.data, self.encoder.held_out()
        lacks_target = any(data.target not in split.dialect["convert"] for split in self.splits.values())
        repeats = Repeats(data.target, bool(data.target) and lacks_target)
        is_stream = data.layout == "stream"
        stride = 1 if is_stream else len(held_out) // SAMPLE_ROWS + 1
        for name, split in self.splits.items():
            for index, row in enumerate(self.encoder.rows(split)):
                is_held_out = name == TRAINING and not is_stream and held_out[index]
                if name == TRAINING and not is_stream and repeats.add_training_row(index, row.values, is_held_out):
                    row.faults.append(("duplicate", ""))
                if (name != TRAINING or is_held_out) and not is_stream:
                    repeats.add_scored_row(HELD_OUT if is_held_out else name, row.place, row.values)
                if name == TRAINING and index % stride == 0 and len(self.lengths) < SAMPLE_ROWS:
                    self.lengths.append(row.length)
                    self.example_lengths += self.encoder.trained_lengths(row)
                    self.sides += map(self.encoder.sides, row.examples)
                self._count(name, index if name == TRAINING else None, row)
                self.rows[HELD_OUT] += bool(is_held_out)
                self.examples[HELD_OUT if is_held_out else name] += len(self.encoder.trained_lengths(row))
                yield
        for name, place, index in repeats.leaks():
            self.findings[name, "leaked"].add(place, [], index)

    def _count(self, split: str, index: int | None, row: Row) -> None:
        self.rows[split] += 1
        self.uncut[split] = max(self.uncut[split], row.length)
        for example in row.examples:
            self.longest = list(map(max, self.longest, self.encoder.sides(example)))
        for kind in dict(row.faults):
            self.findings[split, kind].add(row.place, [detail for other, detail in row.faults if other == kind], index)

    def advance(self, seconds: float) -> None:
        end = time.monotonic() + seconds
        try:
            for _ in self.steps or ():
                if time.monotonic() > end:
                    return
        except UserError as error:
            self.failure = str(error)
        except Exception as error:  # The file may have changed since it was validated, or the network may have failed.
            self.failure = f"Cannot read the rows: {gist(error).rstrip('.')}. Check the data, and plan again."
        self.steps = None

    def facts(self) -> TokenFacts:
        data, is_done = self.job.data, self.steps is None
        is_whole = is_done and not self.failure and all(split.rows for split in self.splits.values())
        # A micro-batch is padded to its longest row.
        usual = [sorted(side)[len(side) * 9 // 10] for side in zip(*self.sides or [(1, 0)], strict=True)]
        odd: dict[str, OddRows] = {}
        for (_, kind), finding in self.findings.items():
            earlier = odd.get(kind, OddRows(0, []))
            if finding.rows:
                odd[kind] = OddRows(earlier.count + finding.places.count, sorted({*earlier.rows, *finding.rows}))
        cut = self.findings.get((TRAINING, "cut"), Finding()).places.count
        return TokenFacts(
            rows_read=self.encoder.rows_read,
            rows_to_read=self.encoder.rows_read if is_done else sum(map(self.encoder.size, self.splits.values())),
            is_done=is_done,
            rows=self.rows[TRAINING] if is_whole or data.layout == "stream" else self.encoder.size(data.train),
            lengths=self.lengths,
            example_lengths=self.example_lengths,
            longest_uncut=self.uncut[TRAINING],
            cut_share=cut / max(self.rows[TRAINING], 1),
            train_examples=self.examples[TRAINING] if is_done and data.train.rows and not self.failure else None,
            usual=usual,
            longest=self.longest if is_whole and data.layout != "stream" else None,
            odd=odd,
            problems=[Problem("error", self.failure)] if self.failure else list(self._problems()) if is_done else [],
        )

    def _problems(self) -> Iterator[Problem]:
        for name in (TRAINING, "validation", HELD_OUT):
            if not self.examples[name] and (self.rows[name] or name == TRAINING):
                yield Problem("error", self._why_empty(name))
        for kind in KINDS:
            yield from (self._problem(name, kind) for name in [*self.splits, HELD_OUT] if (name, kind) in self.findings)
        if streamed := [name for name, split in self.splits.items() if split.rows is None]:
            yield Problem("note", f"Of the streamed {streamed[0]} data, the first {STREAMED_ROWS:,} rows were checked.")

    def _why_empty(self, split: str) -> str:
        if not self.job.data.templated:
            return f"The {split} text is too short to learn from. Give more text."
        fix = "Set validation, or validation_share = 0" if split == HELD_OUT else "Add the assistant's messages"
        if (split, "dropped") in self.findings:
            fix = "The chat template drops them. Choose another model, or set chat_template"
        return f"There is no answer to train on in any {split} row. {fix}."

    def _problem(self, split: str, name: str) -> Problem:
        kind, finding, spec = KINDS[name], self.findings[split, name], self.job.spec
        count, total, longest = finding.places.count, self.rows[split], self.uncut[split]
        keys = ["max_length", *["max_target_length"] * (self.job.task.labels_per == "target token")]
        limit = " and ".join(f"{key} {getattr(spec, key):,}" for key in keys)
        details = (" " if name == "other_prompt" else " and ").join(sorted(finding.details))
        told = kind.message.format(details=details, split=split, limit=limit, longest=longest)
        noun = "block" if self.job.data.layout == "stream" else "row"
        message = f"In {count:,} of {total:,} {split} {noun}{'s' * (total != 1)}, {told} See {finding.places}."
        severity = ("warning" if count > total / 20 else "note") if kind.severity == "by share" else kind.severity
        enough = min(longest + -longest % 64, self.positions or longest + 64)
        can_grow = name in ("cut", "pieces") and len(keys) == 1 and enough > int(spec.max_length)
        return Problem(severity, message, {"max_length": enough} if can_grow else {})


_checks: dict[str, Check] = {}


def advance(key: str, job: Job, model: ModelFacts, seconds: float) -> TokenFacts:
    """Go on with the check that has this key, or start it."""
    check = _checks[key] = _checks.pop(key) if key in _checks else Check(job, model)
    for old in list(_checks)[:-REMEMBERED]:
        del _checks[old]
    check.advance(seconds)
    return check.facts()
