"""The contents of the wheel. clean_install.py goes further: it installs the dependencies and trains a model."""

import json
import os
import subprocess
import sys
from pathlib import Path

REPOSITORY = Path(__file__).parents[2]
USE = """
import sys, workbench
assert not {"torch", "pydantic", "ipywidgets"} & set(sys.modules), "Importing the package must load no large library."
from workbench.presets import STARTER
assert workbench.Workbench().spec == STARTER
print(workbench.__file__)
"""


def files_in(folder):
    paths = (path for path in folder.rglob("*") if path.is_file() and "__pycache__" not in path.parts)
    return {path.relative_to(folder) for path in paths}


def test_a_wheel_built_without_node_has_the_command_the_widgets_and_the_extension(tmp_path):
    target = tmp_path / "installed"
    install = [sys.executable, "-m", "pip", "install", "--no-deps", "--no-compile", "--target", target, REPOSITORY]
    subprocess.run(install, check=True, env=os.environ | {"PATH": ""})

    assert files_in(target / "workbench") == files_in(REPOSITORY / "workbench")
    extension = target / "share" / "jupyter" / "labextensions" / "training-workbench"
    assert files_in(extension) == files_in(REPOSITORY / "extensions" / "built")
    assert (extension / json.loads((extension / "package.json").read_text())["jupyterlab"]["_build"]["load"]).is_file()
    assert "workbench.server" in (target / "etc/jupyter/jupyter_server_config.d/workbench.json").read_text()

    def output_of(*command):
        return subprocess.check_output(command, env=os.environ | {"PYTHONPATH": str(target)}, text=True)

    assert "export" in output_of(target / "bin" / "workbench", "--help")
    assert Path(output_of(sys.executable, "-c", USE).strip()).is_relative_to(target)


def test_the_built_files_and_the_lock_file_contain_no_registry_url_or_local_path():
    extensions = REPOSITORY / "extensions"
    assert '"resolved"' not in (extensions / "package-lock.json").read_text()
    for path in files_in(extensions / "built"):
        assert "/extensions/" not in (extensions / "built" / path).read_text(), path
