"""What the helper finds out about a spec's model and data. Importing this loads no torch."""

from dataclasses import dataclass, field
from typing import Any

from ...data.facts import DataFacts
from ...models.facts import ModelFacts
from ...script.job import Job
from ..problems import Problem


@dataclass(frozen=True)
class TokenFacts:
    """What the script's own tokenizing makes of the first training rows."""

    sampled_rows: int
    lengths: list[int]  # Tokens of each sampled row before cutting.
    cut_share: float
    example: list[tuple[str, bool]]  # One row as the model sees it: stretches of text, and whether each is trained on.
    train_examples: int | None  # After holding out and cutting text into blocks. None where only the run can count.
    usual: list[int]  # Tokens of the input and of an encoder-decoder's target, in a usual micro-batch.
    longest: list[int] | None  # The same for the longest rows of all the data. None where it is too large to search.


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
