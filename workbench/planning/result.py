"""Problems with a spec, and facts about its rows."""

import json
from dataclasses import dataclass, field
from typing import Any, Literal

from ..errors import UserError


@dataclass(frozen=True)
class Problem:
    severity: Literal["error", "warning", "note"]  # Only an error blocks a launch.
    message: str  # The cause, then the cure.
    fix: dict[str, Any] = field(default_factory=dict)  # Changes to the spec that cure it, where there are such.
    only_here: bool = False  # A limit of this machine, which does not bar exporting the script for another.
    options: dict[str, dict[str, Any]] = field(default_factory=dict)  # Other cures than `fix`, by their names.

    @property
    def in_full(self) -> str:
        """For where there are no buttons."""
        settings = {
            name: ", ".join(f"{k} = {json.dumps(v)}" for k, v in fix.items()) for name, fix in self.options.items()
        }
        return self.message + "".join(
            f"\n  {name}: {changes}".replace("null", "none") for name, changes in settings.items()
        )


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
    usual: list[int]  # Tokens of the input and of an encoder-decoder's target, in a usual pass.
    longest: list[int] | None  # The same for the longest rows of all the data. None where it is too large to search.
