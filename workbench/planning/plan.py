"""A plan: all that is known of a job before its launch."""

from collections.abc import Iterator
from dataclasses import asdict, dataclass
from functools import cached_property
from typing import Any

from ..data.facts import DataFacts
from ..errors import UserError
from ..hardware import Hardware
from ..models.facts import ModelFacts
from ..placement import why_not_here
from ..script.job import Job
from ..spec import Spec
from .probe.facts import ShownRow, TokenFacts
from .problems import Problem
from .rows.client import JobRows
from .search.auto import settings_of
from .search.comparison import Option, compare
from .search.fit import Estimator, Fit
from .text import COLUMNS, aligned, chosen_data, needs, option_cells


@dataclass(frozen=True, repr=False)
class Plan:
    """Public are `spec`, `problems`, `fits`, `memory`, `examples()` and `to_dict()`.

    What an error kept from being found is None.
    """

    spec: Spec  # With every `auto` settled, as far as errors allow.
    problems: list[Problem]
    hardware: Hardware | None = None
    world_size: int = 1
    model: ModelFacts | None = None
    data: DataFacts | None = None
    tokens: TokenFacts | None = None
    rows: JobRows | None = None
    job: Job | None = None
    estimator: Estimator | None = None
    fit: Fit | None = None
    reason: str = ""  # Why `auto` chose as it did.
    script: str | None = None  # The text of train.py.

    def __repr__(self) -> str:
        lines = []
        if (fit := self.fit) and self.model:
            nodes = f"{self.spec.nodes} nodes, each " * (self.spec.nodes > 1)
            verdict = f"{'It fits' if fit.fits else 'It does not fit'} on {nodes}{self.hardware}. {self.reason}"
            model = f"{self.model.parameters:,} parameters, {self.model.trainable_parameters:,} trained"
            lines += [verdict.strip(), "", *aligned([["Model", model], *self.chosen, *needs(fit)])]
            lines += ["", *aligned([COLUMNS, *map(option_cells, self.options)])]
        lines += [f"\n{problem.severity.capitalize()}: {problem.in_full}" for problem in self.problems]
        return "\n".join(lines).strip()

    @property
    def chosen(self) -> list[list[str]]:
        """The task, the columns and the template, each after its title."""
        return chosen_data(self.job) if self.job and self.data else []

    def examples(self, rows: int | None = None) -> list[dict[str, Any]]:
        """The training rows as the model gets them, in the file's order: all, or the first `rows`.

        Each has `text`, decoded with its special tokens, and `trained`, the stretches that the loss covers.
        """
        return [example.to_dict() for row in self.trained_rows(rows) for example in row.examples]

    def trained_rows(self, count: int | None) -> Iterator[ShownRow]:
        if not self.rows:
            raise UserError("\n".join(problem.in_full for problem in self.problems if problem.severity != "note"))
        return self.rows.trained(count)

    @property
    def errors(self) -> list[Problem]:
        return [problem for problem in self.problems if problem.severity == "error"]

    @property
    def fits(self) -> bool | None:
        """Whether the devices' and the host's memory will do."""
        return self.fit.fits if self.fit else None

    @property
    def memory(self) -> dict[str, int] | None:
        """Bytes on each device."""
        return asdict(self.fit.device) if self.fit else None

    @property
    def predicted_memory(self) -> int | None:
        """Bytes per device, of the kind that a run's `step` events report."""
        if not self.fit:
            return None
        overhead = 0 if self.fit.capacity else self.fit.host.processes + self.fit.host.gaps
        return self.fit.device.peak + overhead * self.spec.nodes // self.world_size

    @cached_property
    def options(self) -> list[Option]:
        return compare(self.estimator, self.model.architecture.max_positions) if self.estimator and self.model else []

    @property
    def accumulation_steps(self) -> int | None:
        micro = self.spec.micro_batch_size
        return self.spec.batch_size // (self.world_size * micro) if isinstance(micro, int) else None

    @property
    def steps_per_epoch(self) -> int | None:
        examples = self.tokens and self.tokens.train_examples
        return -(-examples // self.spec.batch_size) if examples else None

    @property
    def total_steps(self) -> int | None:
        return self.spec.max_steps or (self.steps_per_epoch and self.spec.epochs * self.steps_per_epoch)

    def checked_script(self) -> str:
        """The script, if it may be launched from here."""
        if self.errors or self.script is None:
            raise UserError("\n".join(problem.in_full for problem in self.errors))
        if obstacle := why_not_here(self.spec):
            raise UserError(obstacle)
        return self.script

    def to_dict(self) -> dict[str, Any]:
        """What `workbench plan --json` prints."""
        fit = self.fit
        return {
            "parameters": self.model and self.model.parameters,
            "trainable_parameters": self.model and self.model.trainable_parameters,
            "chosen": {title.lower(): text for title, text in self.chosen},
            "train_rows": self.tokens and self.tokens.train_examples,
            "steps_per_epoch": self.steps_per_epoch,
            "total_steps": self.total_steps,
            "world_size": self.world_size,
            "fits": self.fits,
            "reason": self.reason,
            "problems": [
                {
                    "severity": problem.severity,
                    "message": problem.message,
                    "fix": problem.fix,
                    "options": problem.options,
                }
                for problem in self.problems
            ],
            "memory": self.memory,
            "capacity": fit and fit.capacity,
            "host_memory": fit and {"peak": fit.host.peak, "capacity": fit.host_capacity},
            "disk": fit and {key: getattr(fit.disk, key) for key in ("checkpoints", "model", "nvme")},
            "estimated_tokens_per_second": fit and fit.tokens_per_second,
            "strategies": list(map(_option_as_dict, self.options)),
            "spec": self.spec.model_dump(),
        }


def _option_as_dict(option: Option) -> dict[str, Any]:
    return settings_of(option.fit) | {
        "fits": option.fit.fits,
        "memory": asdict(option.fit.device),
        "host_memory": option.fit.host.peak,
        "estimated_tokens_per_second": option.fit.tokens_per_second,
        "largest_micro_batch": option.largest_micro_batch,
        "longest_input": option.longest_input,
    }
