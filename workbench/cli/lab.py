"""The command that opens JupyterLab."""

import argparse
import os
import sys
from pathlib import Path

import typer

from ..errors import UserError
from .app import app

NOTEBOOK = "workbench.ipynb"
FIRST_CELL = "from workbench import Workbench\n\nWorkbench()  # Press Shift+Enter to open it."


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
