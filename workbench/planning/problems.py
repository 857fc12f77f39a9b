"""A problem with a spec, and how to fix it."""

import json
from dataclasses import dataclass, field
from typing import Any, Literal


@dataclass(frozen=True)
class Problem:
    severity: Literal["error", "warning", "note"]  # Only an error blocks a launch.
    message: str  # The cause, then the fix.
    fix: dict[str, Any] = field(default_factory=dict)  # Changes to the spec that fix it, if there are any.
    only_here: bool = False  # A limit of this machine, which does not bar exporting the script for another.
    options: dict[str, dict[str, Any]] = field(default_factory=dict)  # Other fixes than `fix`, by their names.

    @property
    def in_full(self) -> str:
        """The message with its options, for where there are no buttons."""
        settings = {
            name: ", ".join(f"{k} = {json.dumps(v)}" for k, v in fix.items()) for name, fix in self.options.items()
        }
        return self.message + "".join(
            f"\n  {name}: {changes}".replace("null", "none") for name, changes in settings.items()
        )
