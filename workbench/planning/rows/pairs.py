"""Runs in the helper. It tokenizes pairs of a better and a worse answer, each of which becomes two examples."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from ...data.facts import Split
from ...models.facts import ModelFacts
from ...script.job import Job
from .conversation_faults import Fault
from .encoder import Example, Placed, Row, RowEncoder

PAIR_POINTS = ["runtime.pairs.encode_pairs"]


class PairEncoder(RowEncoder):
    def __init__(self, job: Job, model: ModelFacts) -> None:
        super().__init__(job, model, *PAIR_POINTS * job.data.templated)

    def trained_lengths(self, row: Row) -> list[int]:
        """A pair is batched as one example."""
        return [sum(super().trained_lengths(row))] if row.examples else []

    def _pair(self, place: str, values: dict[str, Any], wholes: list[Example], examples: list[Example]) -> Row:
        faults: list[Fault] = [fault for both in zip(wholes, examples, strict=True) for fault in self._cuts(*both)]
        faults = [fault for fault in faults if fault[0] != "no_stop"]  # DPO does not teach the model where to stop.
        faults += [("same_answers", "")] * (bool(examples) and examples[0] == examples[1] and wholes[0] != wholes[1])
        return Row(place, values, examples, max((len(ids) for ids, _ in wholes), default=0), faults)

    def _texts(self, piece: list[Placed]) -> Iterator[Row]:
        """A test set may have no rejected answers."""
        filled = [(place, {"rejected": ""} | values) for place, values in piece]
        wholes, examples = (self._encode(filled, limits) for limits in (self._uncut, self.cfg))
        for (place, values), whole, example in zip(piece, wholes, examples, strict=True):
            self.rows_read += 1
            yield self._pair(place, values, _apart(*whole), _apart(*example))

    def _conversation(self, place: str, values: dict[str, Any], split: Split) -> Row:
        code, cfg, tokenizer = self.code, self.cfg, self.tokenizer
        self.rows_read += 1
        columns = {name: [value] for name, value in values.items()}
        with self._refusals_named(place):
            if "rejected" not in values:  # It is a test set, whose prompts are answered.
                prompt = code.chat_prompt(tokenizer, code.conversations(columns, cfg)[0])
                return Row(place, values, [(prompt[-cfg.max_length :], [])], len(prompt))
            (pair,) = code.paired_conversations(columns, cfg)
            faults = []
            for chat in pair:
                exchanges = code.exchanges(cfg, tokenizer, chat)
                faults += self._template_faults(chat, exchanges)
                faults += [("later_answers", "")] * (len(code.token_stretches(tokenizer, [*exchanges.values()])) > 1)
            stretches = code.paired_stretches(cfg, tokenizer, pair)
        if not stretches:
            return Row(place, values, [], 0, [*faults, ("nothing", "")])
        encoded = (code.encode({"stretches": [stretches]}, limits, tokenizer) for limits in (self._uncut, cfg))
        row = self._pair(place, values, *(_apart(*one["input_ids"], *one["labels"]) for one in encoded))
        return replace(row, faults=faults + row.faults)


def _apart(tokens: Any, labels: Any) -> list[Example]:
    return list(zip(tokens, labels, strict=True))


def encoder_for(job: Job, model: ModelFacts) -> RowEncoder:
    return PairEncoder(job, model) if job.task.takes_pairs else RowEncoder(job, model)
