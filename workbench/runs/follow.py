"""Following a run in a terminal."""

import time
from pathlib import Path

from rich import progress as bars
from rich.console import Console

from .events import Event, EventReader, Progress
from .folder import EVENTS, LOG, MODEL
from .status import State, read_state
from .summary import describe_evaluation, describe_step, duration

# Where the output is a file or a pipe, a line this many seconds apart stands in for the bar.
LINE_EVERY = 10


class Follower:
    def __init__(self, folder: Path, console: Console) -> None:
        self._folder = folder
        self._console = console
        self._reader = EventReader(folder / EVENTS)
        self._progress = Progress()
        self._last_line = (0, -float("inf"))  # Its step and its time.

    def follow(self) -> State:
        """Show the run until it ends. After an interruption, a second call carries on from where this one was."""
        columns = [bars.SpinnerColumn(), bars.BarColumn(20), bars.TextColumn("{task.description}", markup=False)]
        live = self._console.is_terminal
        with bars.Progress(*columns, console=self._console, transient=True, disable=not live) as bar:
            task = bar.add_task("Starting", total=None)
            while True:
                state = read_state(self._folder)  # Before the events, so that an ended run's are all there.
                for event in self._reader.read():
                    self._take(event, live)
                if not state.active:
                    break
                progress = self._progress
                bar.update(task, description=self._line(), completed=progress.step, total=progress.total_steps)
                if not live and time.monotonic() - self._last_line[1] > LINE_EVERY:
                    self._print_step()
                time.sleep(0.25)
        self._print_step()
        self._print_end(state)
        return state

    def _take(self, event: Event, live: bool) -> None:
        self._progress.add(event)
        if event["event"] == "note":
            self._console.print(f"Note: {event.get('message')}", style="yellow")
        elif event["event"] == "eval":
            self._console.print(describe_evaluation(event))
        elif event["event"] == "phase" and not live and not self._progress.step:
            self._console.print(self._progress.phase)

    def _line(self) -> str:
        progress = self._progress
        if not progress.step:
            return progress.phase or "Starting"
        total = f"/{progress.total_steps}" if progress.total_steps else ""
        left = f", {duration(seconds)} left" if (seconds := progress.seconds_left) and not progress.end else ""
        return f"step {progress.step}{total}: {progress.phase or describe_step(progress.latest) + left}"

    def _print_step(self) -> None:
        if self._progress.step > self._last_line[0]:
            self._console.print(self._line())
            self._last_line = (self._progress.step, time.monotonic())

    def _print_end(self, state: State) -> None:
        name, reason = self._folder.name, self._progress.end.get("reason")
        if state.status == "failed":
            self._console.print(f"{name} failed: {state.error}", style="red")
            self._console.print(f"Its whole output is in {self._folder / LOG}")
        elif state.status == "unknown":
            self._console.print(f"{name} has gone silent without recording its end.", style="yellow")
        else:
            self._console.print(f"{name} {state.status}{f' ({reason})' if reason else ''}.", style="green")
            if (self._folder / MODEL).is_dir():
                self._console.print(f"The model is in {self._folder / MODEL}")
