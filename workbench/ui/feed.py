"""One run's folder, read incrementally into what the monitor shows."""

import time
from functools import cached_property
from pathlib import Path
from typing import Any, Self

from ..recipe.runtime.origin import PARENT_EVENTS
from ..runs.analysis.diagnosis import diagnose
from ..runs.analysis.pace import measure_pace
from ..runs.analysis.summary import duration, figure, recent_peak
from ..runs.launch.status import State, is_current, read_state
from ..runs.store import log
from ..runs.store.events import EventReader, number, scores, step_of
from ..runs.store.folder import EVENTS, LOG, MODEL, SCRIPT, newest_checkpoint
from ..runs.store.progress import Progress
from ..runs.store.record import Record
from ..runs.store.script_config import config_of_run
from .curves import Curves
from .custom_charts import CustomCharts
from .labels import metric_title
from .messages import file_part, in_parts
from .pace_view import pace_view
from .sample_answers import SampleAnswers
from .wording import count

LOG_LINES = 60
VALIDATIONS_SHOWN = 5


class Feed:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.state = State("unknown")
        self._record = Record()
        self._began = 0.0
        self._opening_notes: list[str] | None = None  # Those before any other event. A fork's say what it keeps.
        self._reader = EventReader(folder / EVENTS, skim=True)
        self._progress = Progress()
        self._curves = Curves()
        self._custom_charts = CustomCharts()
        self._samples = SampleAnswers()
        self._parent_reader = EventReader(folder / PARENT_EVENTS, skim=True)
        self._parent_curves, self._parent_charts = Curves(), CustomCharts()

    def update(self) -> Self:
        self.state = read_state(self.folder)  # Read before the events, so that none of an ended run's events is missed.
        self._record = Record.read(self.folder)
        for event in self._parent_reader.read():
            self._parent_curves.add(event)
            self._parent_charts.add(event)
            self._samples.add(event)
        for event in self._reader.read():
            if self._opening_notes is None and event["event"] != "note":
                self._opening_notes = list(self._progress.notes)
            self._samples.add(event)
            self._progress.add(event)
            self._curves.add(event)
            self._custom_charts.add(event)
            if not self._began or self._began < self._record.launched:
                self._began = number(event.get("time")) or 0.0
        return self

    def plots(self) -> dict[str, Any]:
        levels = {"capacity": number(self._progress.start.get("capacity")), "predicted": self._record.predicted_memory}
        in_gibibytes = {name: size and size / 2**30 for name, size in levels.items()}
        custom = self._custom_charts.view(self._curves.validation)
        return {"run": str(self.folder), **in_gibibytes, **self._curves.traces(), **custom, "parent": self._parent()}

    def _parent(self) -> dict[str, Any] | None:
        if not self._record.parent:
            return None
        curves, traces = self._parent_curves, self._parent_curves.traces()
        custom = self._parent_charts.view(curves.validation)["custom"]
        return {"loss": traces["loss"], "validation": traces["validation"], "custom": custom}

    def samples(self) -> list[dict[str, Any]]:
        return self._samples.view(self._progress.first_step)

    def view(self) -> dict[str, Any]:
        progress = self._progress
        has_model = not self.state.active and (self.folder / MODEL).is_dir()
        opening_notes = list(progress.notes) if self._opening_notes is None else self._opening_notes
        fork_notes = opening_notes if self._record.parent else []
        return {
            "name": self.folder.name,
            "folder": str(self.folder),
            "status": self.state.status,
            "about": self._about(),
            "activity": self._activity(),
            "clock": self._clock(),
            "step": progress.step,
            "first_step": progress.first_step,
            "total": progress.total_steps,
            "error": self.state.error,
            "diagnosis": self._diagnosis(),
            "can_save": self.state.status == "running" and self._is_training(),
            "within_reach": self.state.within_reach,
            "resume": self._resume_label(),
            "fork_notes": fork_notes,
            "notes": [in_parts(note) for note in progress.notes if note not in fork_notes],
            "model": file_part(self.folder / MODEL) if has_model else "",
            "tiles": self._tiles(),
            "pace": pace_view(measure_pace(progress, self._config)) if progress.recent_steps else None,
            "trace": file_part(self.folder / progress.trace) if progress.trace else "",
            "evaluations": self._evaluations(),
            "log": "\n".join(log.tail(self.folder / LOG)[-LOG_LINES:]),
        }

    @cached_property
    def _config(self) -> dict[str, Any]:
        return config_of_run(self.folder)

    @property
    def _when_before(self) -> str:
        return "at the fork" if self._progress.first_step else "before training"

    def _is_training(self) -> bool:
        return is_current(self._progress.start, self._record) or is_current(self._progress.latest, self._record)

    def _diagnosis(self) -> dict[str, Any] | None:
        found = diagnose(self.folder, self.state.error) if self.state.error else None
        if not (found and found.cause):
            return None
        return {"cause": found.cause, "advice": in_parts(found.advice), "fix": found.fix.title if found.fix else ""}

    def _resume_label(self) -> str:
        if self.state.active or self.state.status == "finished" or not (self.folder / SCRIPT).is_file():
            return ""
        step = newest_checkpoint(self.folder) or self._progress.checkpoint
        return f"Resume from step {step:,}" if step else "Start again"

    def _about(self) -> str:
        start = self._progress.start
        parts = [f"{start.get('world_size', 1)} × {start['device']}"] if start.get("device") else []
        if parameters := number(start.get("parameters")):
            trainable = number(start.get("trainable_parameters")) or parameters
            parts.append(
                f"{count(parameters)} parameters" + f", {count(trainable)} trainable" * (trainable < parameters)
            )
        if parent := self._record.parent:
            parts.append(f"forked from {parent.get('name')} at step {step_of(parent) or 0:,}")
        return " · ".join(parts)

    def _activity(self) -> str:
        progress = self._progress
        total = f" of {progress.total_steps:,}" if progress.total_steps else ""
        steps = f"Step {progress.step:,}{total}" if progress.step else ""
        if steps and progress.first_step and progress.total_steps:
            done, own = (step - progress.first_step for step in (progress.step, progress.total_steps))
            steps += f" ({done:,} of this run's {own:,})"
        if not self.state.active:
            doing = str(progress.end.get("reason") or "")
        elif self.state.status == "queued":
            doing = f"Waiting for {self.state.waiting_for}"
        elif self.state.status == "stopping":
            doing = progress.phase or "Finishing the step, then saving a checkpoint and the model"
        elif self._is_training():
            doing = progress.phase or ("" if progress.recent_steps else "Taking the first step")
        else:
            doing = progress.phase or "Starting the processes and importing libraries"
        saved = f"Checkpoint at step {progress.checkpoint:,}" if progress.checkpoint and self.state.active else ""
        return " · ".join(filter(None, [steps, saved, doing]))

    def _clock(self) -> str:
        """The time is counted from the script's first event, which leaves out the wait in the queue."""
        progress, began = self._progress, self._began
        if self.state.status == "queued":
            return f"{duration(max(time.time() - self._record.launched, 0))} in the queue"
        if not began or began < self._record.launched:
            return ""
        if not self.state.active:
            took = (number(progress.end.get("time")) or 0) - began
            return f"Took {duration(took)}{' since resuming' * progress.is_resumed}" if took > 0 else ""
        elapsed = f"{duration(max(time.time() - began, 0))} so far"
        left = progress.seconds_left if self.state.status == "running" and self._is_training() else None
        return f"{elapsed} · {duration(left)} left" if left else elapsed

    def _tiles(self) -> list[dict[str, str]]:
        progress = self._progress
        latest = progress.latest
        validation = f"validation {figure(progress.before.get('loss'))} {self._when_before}" if progress.before else ""
        if progress.validations:
            validation = f"validation {figure(progress.validations[-1].get('loss'))}"
        loss = "not finite" if latest and latest.get("loss", 0) is None else figure(latest.get("loss"))
        mfu, capacity = number(latest.get("mfu")), number(progress.start.get("capacity"))
        memory = recent_peak(progress)
        room = f"GiB of {capacity / 2**30:.0f}" if capacity else "GiB per process"
        tiles = [
            ("Loss", loss, validation),
            ("Throughput", figure(latest.get("tokens_per_second"), 3), "tokens per second"),
            ("TFLOPS", figure(latest.get("tflops"), 3), f"per device · {mfu:.0%} MFU" if mfu else "per device"),
            ("Peak memory", figure(memory, 3), room),
        ]
        return [{"title": title, "value": value, "detail": detail} for title, value, detail in tiles]

    def _evaluations(self) -> dict[str, Any]:
        progress = self._progress
        kept = [progress.kept | {"split": "validation, saved model", "step": None}] if progress.kept else []
        before = [progress.before | {"split": f"validation, {self._when_before}"}] if progress.before else []
        shown = [*before, *progress.validations[-VALIDATIONS_SHOWN:], *kept, *progress.tests.values()]
        metrics = list(dict.fromkeys(name for event in shown for name in scores(event)))
        rows = [
            [str(event.get("split"))]
            + ["" if (amount := number(event.get(key))) is None else f"{amount:,}" for key in ("step", "rows")]
            + [figure(event.get(name)) for name in metrics]
            for event in reversed(shown)
        ]
        return {"columns": ["Data", "Step", "Rows", *map(metric_title, metrics)], "rows": rows}
