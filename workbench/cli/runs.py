"""The commands that launch and handle runs."""

import sys
import time
from pathlib import Path
from typing import Annotated

import typer
from rich.table import Table

from ..errors import UserError
from ..runs import Run, launch, list_runs
from ..runs.folder import LOG, runs_root
from ..runs.follow import Follower
from ..runs.launcher import is_script, start
from ..runs.status import read_state
from ..runs.stopping import stop_harder
from ..runs.summary import summarize
from ..spec import Spec, with_settings
from .app import RunName, Settings, app, console
from .jobs import plan_aloud

STATUS_STYLES = {"running": "cyan", "stopping": "yellow", "finished": "green", "failed": "red"}


@app.command()
def run(
    source: Annotated[Path, typer.Argument(metavar="SPEC_OR_SCRIPT", help="A TOML spec, or a train.py.")],
    out: Annotated[Path | None, typer.Option(help="A new or empty folder for the run.")] = None,
    detach: Annotated[bool, typer.Option("--detach", help="Print the run's folder and return at once.")] = False,
    settings: Settings = None,
) -> None:
    """Launch a run and follow it. Ctrl-C stops it and keeps the model; closing the terminal does not stop it."""
    if not is_script(source):
        spec = with_settings(Spec.load(source), settings or [])
        folder = start(plan_aloud(spec, to_run_here=True).checked_script(), spec, out).folder
    elif settings:
        raise UserError(f"--set changes a spec, and {source} is a script. Edit the Config class at its top.")
    else:
        folder = launch(source, out).folder
    if detach:
        console.print(str(folder))
        return
    console.print(f"Launched {folder}")
    follower = Follower(folder, console)
    while True:
        try:
            raise typer.Exit(0 if follower.follow().status == "finished" else 1)
        except KeyboardInterrupt:
            stop_harder(folder)
            console.print("Stopping. Ctrl-C again kills the run without saving.", style="yellow")


@app.command()
def ls() -> None:
    """List the runs, newest first."""
    table = Table(box=None, pad_edge=False)
    for title in ("Run", "Status", "Step", "Loss", "Started"):
        table.add_column(title, overflow="fold", justify="right" if title in ("Step", "Loss") else "left")
    for summary in (summarize(found.folder) for found in list_runs()):
        steps = f"{summary.step}/{summary.total_steps}" if summary.total_steps else str(summary.step)
        cells = (summary.name, summary.status, steps, summary.loss, summary.started)
        table.add_row(*cells, style=STATUS_STYLES.get(summary.status))
    if not table.row_count:
        console.print(f"There are no runs in {runs_root()}.")
    else:
        console.width = console.width if console.is_terminal else 500  # Piped names must stay whole.
        console.print(table)


@app.command()
def watch(name: RunName) -> None:
    """Follow a run until it ends. Ctrl-C leaves it running."""
    raise typer.Exit(0 if Follower(Run(name).folder, console).follow().status == "finished" else 1)


@app.command()
def logs(
    name: RunName,
    follow: Annotated[bool, typer.Option("--follow", "-f", help="Keep printing until the run ends.")] = False,
) -> None:
    """Print a run's output."""
    folder = Run(name).folder
    if not (folder / LOG).is_file():
        raise UserError(f"{name} has no {LOG}: a script started by hand prints to its own terminal.")
    with (folder / LOG).open("rb") as log:
        while True:
            more_to_come = follow and read_state(folder).active
            while chunk := log.read(1 << 16):
                sys.stdout.buffer.write(chunk)
            sys.stdout.buffer.flush()
            if not more_to_come:
                return
            time.sleep(0.25)


@app.command()
def stop(
    name: RunName,
    force: Annotated[bool, typer.Option("--force", help="Kill it without saving.")] = False,
) -> None:
    """Stop a run at the end of its step, and wait until it has saved its model. A second stop kills it."""
    found = Run(name)
    found.stop(force)
    console.print(f"{found.folder.name}: {found.status}")


@app.command()
def predict(
    name: RunName,
    file: Annotated[str, typer.Argument(help="Rows with the columns that the run was trained on.")],
    output: Annotated[Path, typer.Option("--output", "-o", help="The CSV file to write.")] = Path("predictions.csv"),
    settings: Annotated[
        list[str] | None, typer.Option("--set", metavar="KEY=VALUE", help="How to read the file, as in separator=tab.")
    ] = None,
) -> None:
    """Write one prediction for each row of a file, in its order."""
    from ..runs.predict import predict_to_file

    predict_to_file(Run(name).folder, file, output, with_settings(Spec(), settings or []))
    console.print(f"Wrote {output}.")
