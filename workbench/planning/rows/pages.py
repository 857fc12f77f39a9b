"""Runs in the helper. It decodes some training rows, with the trained tokens marked."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial
from itertools import compress, cycle, groupby, islice, pairwise

import numpy as np

from ...models.facts import ModelFacts
from ...recipe.common import IGNORE
from ...script.job import Job
from ..probe.facts import ShownExample, ShownRow
from .encoder import Example, Row, RowEncoder
from .pairs import encoder_for


@dataclass
class Cursor:
    """The next page goes on from here, and does not read the file from its start."""

    key: str
    encoder: RowEncoder
    held_out: np.ndarray
    rows: Iterator[Row]
    position: int = 0


_cursor: Cursor | None = None


def read_page(key: str, job: Job, model: ModelFacts, start: int, count: int) -> list[ShownRow]:
    global _cursor
    if not _cursor or _cursor.key != key:
        encoder = encoder_for(job, model)
        _cursor = Cursor(key, encoder, encoder.held_out(), encoder.rows(encoder.job.data.train))
    cursor, encoder = _cursor, _cursor.encoder
    if cursor.position != start:
        cursor.rows = encoder.rows(encoder.job.data.train, start)
    cursor.position = -1  # After an error, the rows cannot go on.
    answers = ("chosen", "rejected") if job.task.takes_pairs else ("",)
    page = [
        ShownRow(
            row.place,
            [replace(_decoded(encoder, one), answer=name) for one, name in zip(row.examples, cycle(answers))],
            job.data.layout != "stream" and bool(cursor.held_out[index]),
            row.faults,
        )
        for index, row in enumerate(islice(cursor.rows, count), start)
    ]
    cursor.position = start + len(page)
    return page


def _decoded(encoder: RowEncoder, example: Example) -> ShownExample:
    def decode(tokens: list[int]) -> str:
        return encoder.tokenizer.decode(tokens, clean_up_tokenization_spaces=False)

    (ids, labels), job = example, encoder.job
    if job.task.labels_per == "input token":
        runs = groupby(zip(ids, labels, strict=True), key=lambda pair: pair[1] != IGNORE)
        spans = [(decode([token for token, _ in run]), trained) for trained, run in runs]
        return ShownExample(decode(ids), spans, len(ids))
    if job.task.labels_per == "word":
        return ShownExample(decode(ids), _tagged(encoder, example), len(ids))
    if job.task.labels_per == "target token":
        answer = decode(labels)
    elif job.task.labels_per == "class":
        answer = ", ".join(compress(encoder.cfg.labels, labels)) or "(no label)"
    else:
        answer = encoder.cfg.labels[labels] if job.data.label_counts else str(labels).removesuffix(".0")
    return ShownExample(decode(ids), [(decode(ids) + "  →  ", False), (answer, True)], sum(encoder.sides(example)))


def _tagged(encoder: RowEncoder, example: Example) -> list[tuple[str, bool]]:
    """Each word as the tokenizer gives it back, followed by its tag."""
    (ids, labels), (_, after) = example, encoder.code.special_tokens(encoder.tokenizer)
    starts, end = [at for at, label in enumerate(labels) if label != IGNORE], len(ids) - len(after)
    decode = partial(encoder.tokenizer.decode, clean_up_tokenization_spaces=False)
    spans = [(decode(ids[: min(starts, default=end)]).strip(), False)]
    for start, stop in pairwise([*starts, end]):
        spans += [(f" {decode(ids[start:stop]).strip()}/", False), (encoder.cfg.labels[labels[start]], True)]
    return [span for span in [*spans, (f" {decode(after)}".rstrip(), False)] if span[0]]
