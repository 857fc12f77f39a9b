from dataclasses import dataclass, field


@dataclass
class Progress:
    """The loop's own state. The rows, the rate and the dropout of a step follow from its number."""

    data: str  # The rows' fingerprint.
    step: int = 0
    seconds: float = 0.0
    history: dict[int, dict[str, float]] = field(default_factory=dict)  # The validations, by step.
    reason: str | None = None  # Why training ends early.
