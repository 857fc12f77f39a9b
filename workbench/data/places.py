"""Where in the files some rows are."""

import re
from dataclasses import dataclass, field


@dataclass
class Places:
    """Counts the rows that have a certain problem, and remembers where the first few are."""

    count: int = 0
    first: list[str] = field(default_factory=list)

    def add(self, place: str) -> None:
        self.count += 1
        if len(self.first) < 5:
            self.first.append(place)

    def __bool__(self) -> bool:
        return self.count > 0

    def __str__(self) -> str:
        name = re.split(r", (?=(?:line|row|item|block) \d)", self.first[0])[0]
        shown = [self.first[0], *(place.removeprefix(f"{name}, ") for place in self.first[1:])]
        joint = "; " if ", item " in self.first[0] else ", "  # An item of a JSON array has a line too.
        return joint.join(shown) + (f" and {self.count - len(shown):,} more" if self.count > len(shown) else "")
