"""What all the commands share."""

from typing import Annotated

import typer
from rich.console import Console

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
