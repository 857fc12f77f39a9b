"""The command that opens JupyterLab."""

import argparse
import itertools
import json
import os
import sys
from pathlib import Path

import typer

from ..errors import UserError
from .app import app

# The extension runs exactly this cell when the notebook opens. extensions/src/starter.ts repeats its text and the
# notebook's names.
CELL = "from workbench import Workbench\n\nWorkbench()"
KERNEL = {"name": "python3", "display_name": "Python 3", "language": "python"}


@app.command(context_settings={"allow_extra_args": True, "ignore_unknown_options": True})
def lab(context: typer.Context) -> None:
    """Open the workbench in JupyterLab. Other options, such as --port 8890, are passed to JupyterLab."""
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    parser.add_argument("--notebook-dir", "--ServerApp.root_dir", type=Path, default=Path())
    known, options = parser.parse_known_args(context.args)
    root = known.notebook_dir.expanduser().absolute()
    notebook = starter_notebook(root)
    if hasattr(os, "geteuid") and os.geteuid() == 0 and "--allow-root" not in options:
        options.append("--allow-root")  # Most GPU containers have no other user.
    landing = [f"--ServerApp.root_dir={root}", f"--LabApp.default_url=/lab/tree/{notebook.name}"]
    os.execv(sys.executable, [sys.executable, "-P", "-m", "jupyterlab", *landing, *options])


def starter_notebook(folder: Path) -> Path:
    """The first of workbench.ipynb, workbench-2.ipynb and so on that is new or still has the cell."""
    import nbformat

    names = itertools.chain(["workbench.ipynb"], (f"workbench-{number}.ipynb" for number in itertools.count(2)))
    path = next(folder / name for name in names if not os.path.lexists(folder / name) or _has_cell(folder / name))
    if not path.exists():
        notebook = nbformat.v4.new_notebook(cells=[nbformat.v4.new_code_cell(CELL)], metadata={"kernelspec": KERNEL})
        try:
            nbformat.write(notebook, path)
        except OSError as error:
            raise UserError(f"Cannot write {path}: {error.strerror}. Start in another folder.") from None
    return path


def _has_cell(notebook: Path) -> bool:
    try:
        cells = json.loads(notebook.read_bytes())["cells"]
        return any(cell["cell_type"] == "code" and "".join(cell["source"]) == CELL for cell in cells)
    except (OSError, ValueError, KeyError, TypeError):
        return False
