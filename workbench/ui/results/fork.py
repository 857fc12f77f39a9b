"""The section that starts a new run from this one."""

from pathlib import Path
from typing import Any

from ...errors import UserError
from ...runs.analysis.summary import Summary, number_text
from ...runs.store.script_config import config_of_run
from ...spec import parse_setting
from ..wording import short_path
from .section import Section, State


class ForkSection(Section):
    name = "fork"
    watched = "checkpoints"

    def describe(self, run: Summary) -> State:
        from ...runs.forking import starting_points  # Imported here, so that the form does not wait for it.

        if not (points := starting_points(self.folder)):
            yet = " yet. Save now, in its monitor, writes one" * run.state.active
            return {"why_not": f"This run has neither a model to go on from, nor a checkpoint{yet}."}
        config = config_of_run(self.folder)
        rate, train = config.get("learning_rate"), (run.settings or {}).get("train") or config.get("train")
        return {
            "points": [
                {"step": point.step, "title": _title(point.step, point.has_optimizer_state)} for point in points
            ],
            "total": run.total_steps,
            "learning_rate": number_text(rate) if isinstance(rate, float) else "",
            "train": short_path(Path(train)) if isinstance(train, str) and train.startswith("/") else str(train or ""),
        }

    def on_fork(self, step: int, more_steps: str, settings: list[list[str]]) -> None:
        """Each of `settings` is a key and its value, as typed."""

        def launch() -> State:
            from ...runs.forking import fork

            forked = fork(self.folder, _changes(step, more_steps.strip(), settings), step)
            self._host._on_open(str(forked.folder))
            return {"forked": {"name": forked.folder.name, "folder": str(forked.folder), "notes": forked.notes}}

        self._perform("Planning the new run…", launch, forked=None)


def _changes(step: int, more_steps: str, settings: list[list[str]]) -> dict[str, Any]:
    if halves := [key or text for key, text in settings if not (key and text)]:
        raise UserError(f"The line with {halves[0]!r} needs both a key and a value. Fill it in, or remove it.")
    changes = [parse_setting(f"{key}={text}") for key, text in settings]
    if more_steps:
        if not (more_steps.isdecimal() and int(more_steps)):
            raise UserError(f"More steps must be a whole number above 0. It is {more_steps!r}.")
        changes.append(("max_steps", step + int(more_steps)))
    keys = [key for key, _ in changes]
    if repeated := [key for key in keys if keys.count(key) > 1]:
        raise UserError(f"{repeated[0]} is given twice. Remove it from the other keys.")
    return dict(changes)


def _title(step: int, has_optimizer_state: bool) -> str:
    return f"Step {step:,}, " + ("with the optimizer state" if has_optimizer_state else "the weights only")
