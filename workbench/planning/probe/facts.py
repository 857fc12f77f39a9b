"""What the helper finds out about a spec's model and data. Importing this loads no torch."""

from dataclasses import dataclass, field
from typing import Any

from ...data.facts import DataFacts
from ...models.facts import ModelFacts
from ...script.job import Job
from ..problems import Problem


@dataclass(frozen=True)
class OddRows:
    count: int
    rows: list[int]  # The indices of the first of them in the training file.


@dataclass(frozen=True)
class TokenFacts:
    """What the script's own tokenizing makes of the rows, as far as the check has come."""

    rows_read: int  # Of all the splits.
    rows_to_read: int
    is_done: bool
    rows: int  # Those of the training file that can be shown, or the blocks of running text.
    lengths: list[int]  # The tokens of a sample of training rows, before cutting.
    example_lengths: list[int]  # The tokens of those rows' examples, as they are trained.
    longest_uncut: int
    cut_share: float
    train_examples: int | None  # After holding out and cutting text into blocks. None where only the run can count.
    usual: list[int]  # Tokens of the input and of an encoder-decoder's target, in a usual micro-batch.
    longest: list[int] | None  # The same for the longest rows of all the data, once all of it has been seen.
    odd: dict[str, OddRows]  # By the kind of finding.
    problems: list[Problem]


@dataclass(frozen=True)
class ShownExample:
    text: str
    spans: list[tuple[str, bool]]  # Stretches of text, and whether each is trained on.
    tokens: int
    answer: str = ""  # In a pair, `chosen` or `rejected`.

    def to_dict(self) -> dict[str, Any]:
        shown = {"text": self.text, "trained": [text for text, trained in self.spans if trained]}
        return shown | {"answer": self.answer} if self.answer else shown


@dataclass(frozen=True)
class ShownRow:
    place: str
    examples: list[ShownExample]  # None if the row trains nothing, and several if its conversation is split.
    is_held_out: bool
    faults: list[tuple[str, str]]  # Each is a kind of finding and its detail.


@dataclass
class JobFacts:
    """A part that an error kept from being found is None."""

    settled: dict[str, Any] = field(default_factory=dict)  # Spec keys whose `auto` the model and the data decide.
    config_changes: dict[str, Any] = field(default_factory=dict)
    problems: list[Problem] = field(default_factory=list)
    model: ModelFacts | None = None
    data: DataFacts | None = None
    tokens: TokenFacts | None = None
    job: Job | None = None  # What the model was built for. Its data is a stand-in where the user's could not be read.
