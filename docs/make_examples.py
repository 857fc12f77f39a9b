"""Exports each spec in examples/. Run it after changing the recipe: a test fails while a script is stale."""

import contextlib
import tempfile
from pathlib import Path

from workbench import export

EXAMPLES = Path(__file__).resolve().with_name("examples")


def scripts() -> dict[Path, str]:
    """An export holds absolute paths, whose length decides where lines break. So it is made in a stand-in checkout."""
    with tempfile.TemporaryDirectory(dir="/tmp") as checkout, contextlib.chdir(checkout):
        Path("workbench").mkdir()
        Path("workbench/samples").symlink_to(EXAMPLES.parents[1] / "workbench" / "samples")
        exported = {spec.with_suffix(".py"): export(spec, f"{spec.stem}.py") for spec in EXAMPLES.glob("*.toml")}
        return {path: file.read_text().replace(f"{Path.cwd()}/", "") for path, file in exported.items()}


if __name__ == "__main__":
    for path, text in scripts().items():
        path.write_text(text)
