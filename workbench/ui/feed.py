"""One run's folder, read bit by bit into what the monitor shows."""

import time
from pathlib import Path
from typing import Any

from ..runs import log
from ..runs.events import EventReader, Progress, number, scores
from ..runs.folder import EVENTS, LOG, MODEL
from ..runs.run import created
from ..runs.status import State, read_state
from ..runs.summary import duration, figure, memory_by_rank
from .curves import Curves
from .wording import count, short_path

LOG_LINES = 60
VALIDATIONS_SHOWN = 5


class Feed:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.state = State("unknown")
        self._created = created(folder)
        self._reader = EventReader(folder / EVENTS)
        self._progress = Progress()
        self._curves = Curves()

    def update(self) -> None:
        self.state = read_state(self.folder)  # Before the events, so that an ended run's are all there.
        for event in self._reader.read():
            self._progress.add(event)
            self._curves.add(event)

    def plots(self) -> dict[str, Any]:
        capacity = number(self._progress.start.get("capacity"))
        return {"run": str(self.folder), "capacity": capacity and capacity / 2**30, **self._curves.traces()}

    def view(self) -> dict[str, Any]:
        progress = self._progress
        has_model = not self.state.active and (self.folder / MODEL).is_dir()
        return {
            "name": self.folder.name,
            "folder": str(self.folder),
            "status": self.state.status,
            "about": self._about(),
            "activity": self._activity(),
            "clock": self._clock(),
            "step": progress.step,
            "total": progress.total_steps,
            "error": self.state.error,
            "notes": list(dict.fromkeys(progress.notes)),
            "model": short_path(self.folder / MODEL) if has_model else "",
            "tiles": self._tiles(),
            "evaluations": self._evaluations(),
            "log": "\n".join(log.tail(self.folder / LOG)[-LOG_LINES:]),
        }

    def _about(self) -> str:
        start = self._progress.start
        parts = [f"{start.get('world_size', 1)} × {start['device']}"] if start.get("device") else []
        if parameters := number(start.get("parameters")):
            trainable = number(start.get("trainable_parameters")) or parameters
            parts.append(f"{count(parameters)} parameters" + f", {count(trainable)} train" * (trainable < parameters))
        return " · ".join(parts)

    def _activity(self) -> str:
        progress = self._progress
        total = f" of {progress.total_steps:,}" if progress.total_steps else ""
        steps = f"Step {progress.step:,}{total}" if progress.step else ""
        if not self.state.active:
            doing = str(progress.end.get("reason") or "")
        elif self.state.status == "stopping":
            doing = progress.phase or "Ending the step, then saving the model"
        else:
            before_steps = (
                "Taking the first step" if progress.start else "Starting the processes and importing libraries"
            )
            doing = progress.phase or ("" if steps else before_steps)
        return " · ".join(filter(None, [steps, doing]))

    def _clock(self) -> str:
        progress = self._progress
        if not self.state.active:
            ended = number(progress.end.get("time"))
            return f"Took {duration(ended - self._created)}" if ended and 0 < self._created < ended else ""
        elapsed = f"{duration(max(time.time() - self._created, 0))} so far" if self._created else ""
        left = progress.seconds_left if self.state.status == "running" else None
        return f"{elapsed} · {duration(left)} left" if left else elapsed

    def _tiles(self) -> list[dict[str, str]]:
        progress = self._progress
        latest = progress.latest
        validations = [event for event in progress.evaluations if event.get("split") == "validation"]
        validation = f"validation {figure(validations[-1].get('loss'))}" if validations else ""
        loss = "not finite" if latest and latest.get("loss", 0) is None else figure(latest.get("loss"))
        mfu, capacity = number(latest.get("mfu")), number(progress.start.get("capacity"))
        memory = max(memory_by_rank(latest), default=None)
        room = f"GiB of {capacity / 2**30:.0f}" if capacity else "GiB a process"
        tiles = [
            ("Loss", loss, validation),
            ("Speed", figure(latest.get("tokens_per_second"), 3), "tokens a second"),
            ("TFLOPS", figure(latest.get("tflops"), 3), f"a device · {mfu:.0%} MFU" if mfu else "a device"),
            ("Peak memory", figure(memory, 3), room),
        ]
        return [{"title": title, "value": value, "detail": detail} for title, value, detail in tiles]

    def _evaluations(self) -> dict[str, Any]:
        everything = self._progress.evaluations
        shown = [event for event in everything if event.get("split") == "validation"][-VALIDATIONS_SHOWN:]
        shown += [event for event in everything if event.get("split") != "validation"]
        metrics = list(dict.fromkeys(name for event in shown for name in scores(event)))
        rows = [
            [str(event.get("split")), f"{event['step']:,}", f"{number(event.get('rows')) or 0:,}"]
            + [figure(event.get(name)) for name in metrics]
            for event in reversed(shown)
        ]
        return {"columns": ["set", "step", "rows", *metrics], "rows": rows}
