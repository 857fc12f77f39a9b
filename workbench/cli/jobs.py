"""The commands for a job that has not been launched."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from ..spec import Spec, with_settings
from .app import Settings, app, console, errors

if TYPE_CHECKING:
    from ..planning import Plan


@app.command()
def export(
    spec: Annotated[Path, typer.Argument(help="A TOML spec.")],
    output: Annotated[Path, typer.Option("--output", "-o", help="The script to write.")] = Path("train.py"),
    settings: Settings = None,
) -> None:
    """Write the standalone training script for a spec."""
    from .. import planning

    job = with_settings(Spec.load(spec), settings or [])
    plan_aloud(job, to_run_here=False)
    planning.export(job, output)
    console.print(f"Wrote {output}. Run it with: python {output} --out DIR")


def plan_aloud(spec: Spec, to_run_here: bool) -> "Plan":
    """Print the problems that will not stop the command. Those that will are raised by whoever asks for the script."""
    from ..planning import plan

    with errors.status("Reading the model's config and the data"):
        planned = plan(spec)
    for problem in planned.problems:
        if problem.severity == "note":
            errors.print(f"Note: {problem.message}")
        elif problem.severity == "warning" or (planned.script and not to_run_here):
            errors.print(f"Warning: {problem.message}", style="yellow")
    return planned
