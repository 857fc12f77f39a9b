"""What planning finds out about a spec."""

from dataclasses import dataclass, field
from typing import Any, Literal

from ..data.facts import DataFacts
from ..errors import UserError
from ..models.facts import ModelFacts
from ..spec import Spec


@dataclass(frozen=True)
class Problem:
    severity: Literal["error", "warning", "note"]  # Only an error blocks a launch.
    message: str  # The cause, then the cure.
    fix: dict[str, Any] = field(default_factory=dict)  # Changes to the spec that cure it, where there are such.
    only_here: bool = False  # A limit of this machine, which does not bar exporting the script for another.


class RefusalError(UserError):
    """A user's mistake, with the changes to the spec that cure it."""

    def __init__(self, message: str, **fix: Any) -> None:
        super().__init__(message)
        self.fix = fix


@dataclass(frozen=True)
class TokenFacts:
    """What the script's own tokenizing makes of the first training rows."""

    sampled_rows: int
    lengths: list[int]  # Tokens of each sampled row before cutting.
    cut_share: float
    example: list[tuple[str, bool]]  # One row as the model sees it: stretches of text, and whether each is trained on.
    train_examples: int | None  # After holding out and cutting text into blocks. None where only the run can count.


@dataclass(frozen=True)
class Plan:
    """A part that an error kept from being found is None."""

    spec: Spec  # With every `auto` settled, if there is no error.
    problems: list[Problem]
    world_size: int = 1
    model: ModelFacts | None = None
    data: DataFacts | None = None
    tokens: TokenFacts | None = None
    script: str | None = None  # The text of train.py.
    predicted_memory: int | None = None  # Bytes a device, of the kind that a run's `step` events report.

    @property
    def errors(self) -> list[Problem]:
        return [problem for problem in self.problems if problem.severity == "error"]

    @property
    def passes(self) -> int | None:
        micro = self.spec.micro_batch_size
        return self.spec.batch_size // (self.world_size * micro) if isinstance(micro, int) else None

    @property
    def total_steps(self) -> int | None:
        if self.spec.max_steps or not (self.tokens and self.tokens.train_examples):
            return self.spec.max_steps
        return self.spec.epochs * -(-self.tokens.train_examples // self.spec.batch_size)

    def checked_script(self) -> str:
        if self.errors or self.script is None:
            raise UserError("\n".join(problem.message for problem in self.errors))
        return self.script
