"""What the script's tokenizing makes of the training rows."""

import heapq
from dataclasses import replace
from itertools import groupby, islice
from typing import Any

from ...errors import UserError
from ...recipe.common import IGNORE
from ...script.execute import load_code
from ...script.job import Job
from ..problems import Problem
from .facts import TokenFacts

SAMPLE_ROWS = 2000
COUNTABLE_LINES = 200_000  # Running text longer than this is left for the run to count.
LONGEST_ROWS = 200
LONGEST_MARGIN = 1.1  # The rows with the most characters need not be those with the most tokens.
UNCUT = 10**9


def measure_tokens(job: Job, tokenizer: Any, problems: list[Problem]) -> TokenFacts:
    code = load_code(job, "job.tasks.encode", "runtime.splits.read_splits", "runtime.splits.rows_at_once")
    cfg, data = code.Config(), job.data
    rows = code.read_rows(cfg.train, cfg.dialects["train"], min(SAMPLE_ROWS, cfg.max_rows or SAMPLE_ROWS))[:]
    try:
        fed = code.encode(rows, cfg, tokenizer)
    except Exception as error:
        raise UserError(
            f"The tokenizer cannot take the training rows: {error}. Check the columns and the tokenizer."
        ) from None
    if not fed["input_ids"]:
        raise UserError("The training text is too short to learn from. Give more text.")
    limits = {key: UNCUT for key in ("max_length", "max_target_length") if hasattr(cfg, key)}
    whole = fed if data.layout == "stream" else code.encode(rows, replace(cfg, **limits), tokenizer)
    lengths = _lengths(job, whole)
    cut = sum(before > after for before, after in zip(lengths, _lengths(job, fed), strict=True))
    sample = f"of the {'first ' if len(lengths) == SAMPLE_ROWS else ''}{len(lengths):,} rows"
    if cut:
        message = f"{cut:,} {sample} are too long and will be cut. A higher max_length keeps more of them."
        problems.append(Problem("warning" if cut > len(lengths) / 20 else "note", message))
    answers = whole["labels"] if data.layout in ("answers", "chat") and job.task.labels_per == "input token" else []
    if late := sum(set(row[: cfg.max_length]) == {IGNORE} for row in answers):
        message = f"In {late:,} {sample} the prompt leaves no room for the answer, so the prompt's start is cut off."
        problems.append(Problem("warning", f"{message} Raise max_length to keep it."))
    example = _example(job, tokenizer, fed["input_ids"][0], fed["labels"][0])
    examples, sides = _count_examples(code, job, tokenizer), _sides(job, fed)
    usual = [sorted(side)[len(side) * 9 // 10] for side in sides]  # A micro-batch is padded to its longest row.
    return TokenFacts(
        len(lengths), lengths, cut / len(lengths), example, examples, usual, _longest(code, job, tokenizer)
    )


def _sides(job: Job, examples: dict[str, list[Any]]) -> list[list[int]]:
    """The lengths of the inputs, and of an encoder-decoder's targets."""
    return [
        list(map(len, examples["input_ids"])),
        examples["targets"] if job.task.labels_per == "target token" else [0],
    ]


def _longest(code: Any, job: Job, tokenizer: Any) -> list[int] | None:
    cfg, data = code.Config(), job.data
    splits = [data.train, *filter(None, [data.validation]), *data.tests.values()]
    if data.layout == "stream" or sum(split.rows or UNCUT for split in splits) > COUNTABLE_LINES:
        return None
    longest = [0, 0]
    for split in splits:
        rows = [row for _, row in islice(code.convert_records(split.location, split.dialect), split.rows)]
        measures = [_characters(list(rows[0])), *(_characters([column]) for column in rows[0])]
        picked = [row for measure in measures for row in heapq.nlargest(LONGEST_ROWS, rows, key=measure)]
        try:
            fed = code.encode({column: [row[column] for row in picked] for column in rows[0]}, cfg, tokenizer)
        except KeyError:  # A test set with no targets.
            return None
        margin = LONGEST_MARGIN if len(rows) > LONGEST_ROWS else 1
        found = [round(max(side, default=0) * margin) for side in _sides(job, fed)]
        longest = list(map(max, longest, found))
    return longest


def _characters(columns: list[str]) -> Any:
    return lambda row: sum(len(str(row[column]).encode(errors="replace")) for column in columns)


def _lengths(job: Job, examples: dict[str, list[Any]]) -> list[int]:
    pairs = zip(examples["input_ids"], examples["targets"], strict=True)
    return [len(ids) + (targets if job.task.labels_per == "target token" else 0) for ids, targets in pairs]


def _example(job: Job, tokenizer: Any, ids: list[int], labels: Any) -> list[tuple[str, bool]]:
    if job.task.labels_per == "input token":
        runs = groupby(zip(ids, labels, strict=True), key=lambda pair: pair[1] != IGNORE)
        return [(tokenizer.decode([token for token, _ in run]), trained) for trained, run in runs]
    if job.task.labels_per == "target token":
        answer = tokenizer.decode(labels)
    else:
        answer = list(job.data.label_counts)[labels] if job.data.label_counts else f"{labels:g}"
    return [(tokenizer.decode(ids) + "  →  ", False), (answer, True)]


def _count_examples(code: Any, job: Job, tokenizer: Any) -> int | None:
    count, cfg = job.data.train.rows, code.Config()
    if job.data.layout != "stream":
        return count and (count if job.data.validation else count - int(count * job.spec.validation_share))
    if count is None or count > COUNTABLE_LINES:
        return None
    lines = code.read_splits(cfg)[0]
    return sum(len(code.encode(batch, cfg, tokenizer)["input_ids"]) for batch in lines.iter(code.rows_at_once(lines)))
