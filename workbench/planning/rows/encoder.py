"""Runs in the helper. It reads and tokenizes a split's rows with the script's own code, one piece at a time."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from itertools import islice
from typing import Any

import numpy as np
from datasets import Dataset

from ...data.facts import Split
from ...errors import UserError, gist
from ...models.facts import ModelFacts
from ...recipe.common import IGNORE
from ...script.execute import load_code
from ...script.job import Job
from .conversation_faults import (
    Exchanges,
    Fault,
    continued_answers,
    control_tokens,
    dropped_text,
    inconsistent_prompts,
    special_tokens_in,
)

CHAT_POINTS = ["runtime.conversations.encode_conversations", "runtime.conversations.chat_prompt"]
UNCUT = 10**9
PIECE_ROWS, PIECE_CHARACTERS = 256, 200_000
STREAMED_ROWS = 2000  # To read all of a streamed dataset would download it twice.
Example = tuple[list[int], Any]  # Its tokens and its labels.
Placed = tuple[str, dict[str, Any]]


@dataclass
class Row:
    """A row of the file, or a block of running text."""

    place: str
    values: dict[str, Any]
    examples: list[Example]
    length: int  # The tokens of its longest example, before cutting.
    faults: list[Fault] = field(default_factory=list)


class RowEncoder:
    def __init__(self, job: Job, model: ModelFacts, *more_points: str) -> None:
        points = ["job.tokenizing.build_tokenizer", "job.tasks.encode", "runtime.readers.rows.convert_records"]
        points += ["runtime.splits.rows_at_once", "runtime.splits.held_out_rows", *more_points]
        points += ["runtime.words.encode_words"] * (job.data.layout == "tags")
        self.job, self.code = job, load_code(job, *points, *CHAT_POINTS * job.data.templated)
        self.cfg = self.code.Config()
        self.tokenizer = tokenizer = self.code.build_tokenizer(self.cfg)
        self.rows_read, self._vocabulary = 0, model.vocabulary
        is_own = tokenizer.unk_token_id not in (tokenizer.bos_token_id, tokenizer.eos_token_id)
        self._unknown = tokenizer.unk_token_id if is_own else None
        self._control_tokens = control_tokens(tokenizer)
        limits = {key: UNCUT for key in ("max_length", "max_target_length") if hasattr(self.cfg, key)}
        self._uncut = replace(self.cfg, **limits)

    def size(self, split: Split) -> int:
        """The rows that are read of a split. Of running text, those that are held out are not."""
        data, rows = self.job.data, STREAMED_ROWS if split.rows is None else split.rows
        return rows - self._held_out_count() if split is data.train and data.layout == "stream" else rows

    def _held_out_count(self) -> int:
        data = self.job.data
        return 0 if data.validation else self.code.held_out_rows(data.train.rows or 0, self.job.spec.validation_share)

    def held_out(self) -> np.ndarray:
        """For each training row, whether it is held out. This is how `Dataset.train_test_split` draws them."""
        mask = np.zeros(self.size(self.job.data.train), bool)
        if self.job.data.layout != "stream" and (count := self._held_out_count()):
            order = np.arange(len(mask), dtype=np.uint32)
            np.random.default_rng(self.job.spec.seed).shuffle(order)
            mask[order[:count]] = True
        return mask

    def rows(self, split: Split, start: int = 0) -> Iterator[Row]:
        placed = islice(self.code.convert_records(split.location, split.dialect), self.size(split))
        if self.job.data.layout == "stream":
            yield from islice(self._blocks(placed), start, None)
        elif self.job.data.templated:
            for place, values in islice(placed, start, None):
                yield self._with_token_faults(self._conversation(place, values, split))
        else:
            read = self._words if self.job.task.labels_per == "word" else self._texts
            for piece in _pieces(islice(placed, start, None)):
                yield from map(self._with_token_faults, read(piece))

    def _encode(self, piece: list[Placed], cfg: Any) -> list[Example]:
        columns = {name: [values[name] for _, values in piece] for name in piece[0][1]}
        if self.job.data.layout == "answers":
            columns.setdefault(cfg.target, [""] * len(piece))  # A test set may have no answers.
        try:
            if self.job.data.layout == "tags":
                encoded = self.code.encode_words(columns, cfg, self.tokenizer, self.code.encode)
            else:
                encoded = self.code.encode(columns, cfg, self.tokenizer)
        except Exception as error:
            raise UserError(
                f"{piece[0][0]}, or a row soon after it: the tokenizer cannot take the text ({gist(error)}). "
                "Check the columns and the tokenizer."
            ) from None
        return _examples(encoded)

    def _blocks(self, lines: Iterator[Placed]) -> Iterator[Row]:
        piece, number = list(islice(lines, 1000)), 0
        size = self.code.rows_at_once(Dataset.from_list([values for _, values in piece]))
        while piece := piece + list(islice(lines, max(size - len(piece), 0))):
            self.rows_read += len(piece[:size])
            for example in self._encode(piece[:size], self.cfg):
                number += 1
                place = f"{piece[0][0].rpartition(', ')[0]}, block {number}"
                yield self._with_token_faults(Row(place, {}, [example], sum(self.sides(example))))
            piece = piece[size:]

    def _texts(self, piece: list[Placed]) -> Iterator[Row]:
        """Only the rows that reach a limit are tokenized again without it."""
        examples, spec = self._encode(piece, self.cfg), self.job.spec
        sides = map(self.sides, examples)
        full = [at for at, (a, b) in enumerate(sides) if a == spec.max_length or b == spec.max_target_length]
        wholes = dict(zip(full, self._encode([piece[at] for at in full], self._uncut) if full else [], strict=True))
        for at, ((place, values), example) in enumerate(zip(piece, examples, strict=True)):
            self.rows_read += 1
            whole = wholes.get(at, example)
            row = Row(place, values, [example], sum(self.sides(whole)), list(self._cuts(whole, example)))
            if self.job.task.labels_per == "input token" and len(example[0]) < 2:
                row.faults.append(("nothing", ""))
            yield row

    def _words(self, piece: list[Placed]) -> Iterator[Row]:
        """A row's examples are the next ones, until all its words have their tags."""
        examples = iter(self._encode(piece, self.cfg))
        for place, values in piece:
            self.rows_read += 1
            own, left = list[Example](), len(self.code.read_words(values[self.cfg.text[0]])[1])
            faults: list[Fault] = [("nothing", "")] * (not left and self.cfg.target in values)
            while left or not own:
                own.append(next(examples))
                left -= len(own[-1][1]) - own[-1][1].count(IGNORE)
            ((whole, _),) = self._encode([(place, values)], self._uncut) if len(own) > 1 else own
            yield Row(place, values, own, len(whole), faults + [("pieces", "")] * (len(own) > 1))

    def _conversation(self, place: str, values: dict[str, Any], split: Split) -> Row:
        code, cfg, tokenizer = self.code, self.cfg, self.tokenizer
        self.rows_read += 1
        is_test = any(split is test for test in self.job.data.tests.values())
        with self._refusals_named(place):
            (chat,) = code.conversations({name: [value] for name, value in values.items()}, cfg)
            exchanges = code.exchanges(cfg, tokenizer, chat)
            faults = self._template_faults(chat, exchanges)
            prompt = code.chat_prompt(tokenizer, chat) if is_test else []
        stretches = {"stretches": code.token_stretches(tokenizer, list(exchanges.values()))}
        wholes, examples = (_examples(code.encode(stretches, limits, tokenizer)) for limits in (self._uncut, cfg))
        faults += [fault for pair in zip(wholes, examples, strict=True) for fault in self._cuts(*pair)]
        faults += [("split", "")] * (len(examples) > 1 and self.job.task.labels_per == "input token")
        faults += [("nothing", "")] * (not examples and not is_test)
        length = max((sum(self.sides(whole)) for whole in wholes), default=len(prompt))
        return Row(place, values, examples or [(prompt[-cfg.max_length :], [])] * is_test, length, faults)

    @contextmanager
    def _refusals_named(self, place: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # A template may raise anything.
            raise UserError(
                f"{place}: the chat template refuses this conversation: {gist(error).rstrip('.')}. Change the row, "
                "or set chat_template to another template's file, or to false for a plain one."
            ) from None

    def _template_faults(self, chat: dict[str, Any], exchanges: Exchanges) -> list[Fault]:
        return [
            *inconsistent_prompts(self.code, self.tokenizer, chat, exchanges),
            *dropped_text(chat, exchanges, str(self.tokenizer.chat_template)),
            *special_tokens_in(chat, self._control_tokens),
            *continued_answers(chat, exchanges),
        ]

    def trained_lengths(self, row: Row) -> list[int]:
        """The input tokens of each example, as training counts and batches them."""
        return [len(ids) for ids, _ in row.examples]

    def sides(self, example: Example) -> tuple[int, int]:
        """The tokens of the input, and of an encoder-decoder's target."""
        return len(example[0]), len(example[1]) if self.job.task.labels_per == "target token" else 0

    def _cuts(self, whole: Example, example: Example) -> Iterator[Fault]:
        if sum(self.sides(whole)) == sum(self.sides(example)):
            return
        if self.job.task.labels_per != "input token":
            yield "cut", ""
            return
        (ids, labels), (kept, kept_labels) = whole, example
        loses_start = kept != ids[: len(kept)]
        loses_end = len(kept_labels) - kept_labels.count(IGNORE) < len(labels) - labels.count(IGNORE)
        yield from [("cut", "")] * (loses_start or loses_end)
        yield from [("start_cut", "")] * loses_start
        yield from [("no_stop", "")] * (loses_end and kept_labels[-1] != IGNORE)

    def _with_token_faults(self, row: Row) -> Row:
        for ids, labels in row.examples:
            tokens = ids + labels if self.job.task.labels_per == "target token" else ids
            if self._unknown is not None and self._unknown in tokens:
                row.faults.append(("unknown", self.tokenizer.unk_token))
            if (highest := max(tokens, default=0)) >= self._vocabulary:
                row.faults.append(("no_embedding", self.tokenizer.convert_ids_to_tokens(highest)))
        row.faults = list(dict.fromkeys(row.faults))
        return row


def _examples(encoded: dict[str, list[Any]]) -> list[Example]:
    return list(zip(encoded["input_ids"], encoded["labels"], strict=True))


def _pieces(placed: Iterator[Placed]) -> Iterator[list[Placed]]:
    piece, size = list[Placed](), 0
    for place, values in placed:
        piece.append((place, values))
        size += sum(map(len, values.values()))
        if len(piece) == PIECE_ROWS or size > PIECE_CHARACTERS:
            yield piece
            piece, size = [], 0
    if piece:
        yield piece
