"""The `workbench` command. Each command imports what it needs, so that training never loads Jupyter or the widgets."""

import argparse
import os
import sys
import time
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer
from rich.console import Console
from rich.table import Table

from .errors import UserError
from .runs import Run, launch, list_runs
from .runs.folder import LOG, runs_root
from .runs.follow import Follower
from .runs.launcher import is_script, start
from .runs.status import read_state
from .runs.stopping import stop_harder
from .runs.summary import summarize
from .spec import Spec, with_settings

if TYPE_CHECKING:
    from .planning import Plan

app = typer.Typer(
    help="Train Hugging Face models. With no command, opens JupyterLab on the workbench.",
    add_completion=False,
    pretty_exceptions_enable=False,
)
# Names, paths and errors are users' text: no markup is read in them, and no line is broken.
console = Console(markup=False, highlight=False, emoji=False, soft_wrap=True)
errors = Console(markup=False, highlight=False, emoji=False, soft_wrap=True, stderr=True)

RunName = Annotated[str, typer.Argument(metavar="RUN", help="A run's name or folder.")]
Settings = Annotated[
    list[str] | None, typer.Option("--set", metavar="KEY=VALUE", help="Change a key of the spec. May be repeated.")
]
NOTEBOOK = "workbench.ipynb"
FIRST_CELL = "from workbench import Workbench\n\nWorkbench()  # Press Shift+Enter to open it."
STATUS_STYLES = {"running": "cyan", "stopping": "yellow", "finished": "green", "failed": "red"}


@app.command(context_settings={"allow_extra_args": True, "ignore_unknown_options": True})
def lab(context: typer.Context) -> None:
    """Open JupyterLab on the workbench. Other options, such as --port 8890, go to JupyterLab."""
    import nbformat

    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    parser.add_argument("--notebook-dir", "--ServerApp.root_dir", type=Path, default=Path())
    known, options = parser.parse_known_args(context.args)
    root = known.notebook_dir.expanduser().absolute()
    if not (root / NOTEBOOK).exists():
        kernel = {"name": "python3", "display_name": "Python 3", "language": "python"}
        notebook = nbformat.v4.new_notebook(cells=[nbformat.v4.new_code_cell(FIRST_CELL)])
        notebook.metadata.kernelspec = kernel
        try:
            nbformat.write(notebook, root / NOTEBOOK)
        except OSError as error:
            raise UserError(f"Cannot write {root / NOTEBOOK}: {error.strerror}. Start in another folder.") from None
    if hasattr(os, "geteuid") and os.geteuid() == 0 and "--allow-root" not in options:
        options.append("--allow-root")  # Most GPU containers have no other user.
    landing = [f"--ServerApp.root_dir={root}", f"--LabApp.default_url=/lab/tree/{NOTEBOOK}"]
    os.execv(sys.executable, [sys.executable, "-P", "-m", "jupyterlab", *landing, *options])


@app.command()
def export(
    spec: Annotated[Path, typer.Argument(help="A TOML spec.")],
    output: Annotated[Path, typer.Option("--output", "-o", help="The script to write.")] = Path("train.py"),
    settings: Settings = None,
) -> None:
    """Write the standalone training script for a spec."""
    from . import planning

    job = with_settings(Spec.load(spec), settings or [])
    _plan_aloud(job, to_run_here=False)
    planning.export(job, output)
    console.print(f"Wrote {output}. Run it with: python {output} --out DIR")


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
        folder = start(_plan_aloud(spec, to_run_here=True).checked_script(), spec, out).folder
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
    from .runs.predict import predict_to_file

    predict_to_file(Run(name).folder, file, output, with_settings(Spec(), settings or []))
    console.print(f"Wrote {output}.")


def _plan_aloud(spec: Spec, to_run_here: bool) -> "Plan":
    """Print the problems that will not stop the command. Those that will are raised by whoever asks for the script."""
    from .planning import plan

    with errors.status("Reading the model's config and the data"):
        planned = plan(spec)
    for problem in planned.problems:
        if problem.severity == "note":
            errors.print(f"Note: {problem.message}")
        elif problem.severity == "warning" or (planned.script and not to_run_here):
            errors.print(f"Warning: {problem.message}", style="yellow")
    return planned


def main() -> None:
    arguments = sys.argv[1:]
    if not arguments or (arguments[0].startswith("-") and arguments[0] != "--help"):
        arguments = ["lab", *arguments]
    try:
        app(arguments, prog_name="workbench")
    except UserError as error:
        errors.print(f"Error: {error}", style="red")
        sys.exit(2)
