"""The command that writes a job's files for other machines."""

from pathlib import Path
from typing import Annotated

import typer

from ..credentials import refuse_credentials
from ..runs.launch.cluster import BATCH_FILE, export_files, node_commands
from ..runs.launch.launcher import launch_request
from ..spec import Spec, changed_keys, with_settings
from .app import Settings, app, console
from .jobs import plan_and_warn


@app.command()
def export_cluster(
    spec: Annotated[Path, typer.Argument(help="A TOML spec.")],
    output: Annotated[Path, typer.Option("--output", "-o", help="The folder to write.")] = Path("cluster-job"),
    settings: Settings = None,
) -> None:
    """Write the script, a batch file for Slurm, and the torchrun command for each node."""
    chosen = with_settings(Spec.load(spec), settings or [])
    refuse_credentials(changed_keys(chosen))
    planned = plan_and_warn(chosen, to_run_here=False)
    script = planned.script or planned.checked_script()
    request = launch_request(script, chosen)
    names = export_files(script, request, output)
    console.print(f"Wrote {', '.join(names)} in {output}. In that folder, with Slurm:\n\nsbatch {BATCH_FILE}\n")
    console.print("Without Slurm:\n\n" + "\n".join(node_commands(request)))
