"""Launching a sweep, and following it in a terminal."""

import time
from pathlib import Path
from typing import Annotated, NoReturn

import typer

from ..runs.analysis.comparison import Comparison
from ..runs.analysis.diagnosis import diagnose
from ..runs.analysis.summary import Summary, summarize
from ..runs.sweeps.grid import expand, parse_grid
from ..runs.sweeps.sweep import Sweep, request_sweep_stop, start_sweep, tally
from ..spec import Spec, with_settings
from .app import Settings, app, console, errors
from .listing import print_table


@app.command()
def sweep(
    spec: Annotated[Path, typer.Argument(help="A TOML spec.")],
    grid: Annotated[list[str], typer.Option(metavar="KEY=A,B", help="A key and its values. May be repeated.")],
    more: Annotated[
        list[str] | None, typer.Argument(metavar="[KEY=A,B]...", help="More keys with their values.")
    ] = None,
    detach: Annotated[bool, typer.Option("--detach", help="Print the sweep's name once it is queued.")] = False,
    settings: Settings = None,
) -> None:
    """Queue a run for every combination of the grid's values, and follow them. Ctrl-C stops the sweep."""
    specs = expand(with_settings(Spec.load(spec), settings or []), parse_grid([*grid, *(more or [])]))
    with errors.status("Planning") as status:
        started = start_sweep(specs, lambda number: status.update(f"Planning run {number} of {len(specs)}"))
    follow_sweep(started, detach, stop_on_interrupt=True)


def follow_sweep(followed: Sweep, detach: bool, stop_on_interrupt: bool) -> NoReturn:
    """Exits with 0 only if every run finishes."""
    if detach:
        console.print(followed.name)
        raise typer.Exit
    console.print(f"{followed.name} has {len(followed)} runs.")
    ended: dict[Path, Summary] = {}
    interrupts = 0
    while len(ended) < len(followed):
        try:
            _follow_until_ended(followed, ended)
        except KeyboardInterrupt:
            if not stop_on_interrupt:
                raise
            request_sweep_stop(followed.name, force=(interrupts := interrupts + 1) > 1)
            console.print("Stopping. Ctrl-C again kills the runs without saving.", style="yellow")
    comparison = Comparison.of([ended[run.folder] for run in followed])
    print_table(comparison.as_text(), numeric=comparison.metrics)
    statuses = [run.state.status for run in comparison.runs]
    console.print(f"{followed.name}: {tally(statuses)}")
    if "stopped" in statuses:
        console.print(f"Resume it with: workbench resume {followed.name}")
    raise typer.Exit(0 if set(statuses) == {"finished"} else 1)


def _follow_until_ended(followed: Sweep, ended: dict[Path, Summary]) -> None:
    with console.status("") as spinner:
        while waiting := [summarize(run.folder) for run in followed if run.folder not in ended]:
            for run in waiting:
                if not run.state.active:
                    ended[run.folder] = run
                    why = f": {diagnose(run.folder, run.state.error)}" if run.state.status == "failed" else ""
                    console.print(f"{run.folder.name} {run.state.status}{why}", style="red" if why else None)
            going = [f"{run.folder.name} at step {run.steps}" for run in waiting if run.state.status == "running"]
            spinner.update(" · ".join([f"{len(ended)} of {len(followed)} have ended", *going[:3]]))
            time.sleep(1 if len(ended) < len(followed) else 0)
