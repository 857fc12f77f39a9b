import subprocess
import sys
from pathlib import Path

import pytest


@pytest.fixture
def toy(monkeypatch):
    """Returns the path of toy_train.py, and selects the behaviour that it will show."""

    def choose(behaviour=""):
        monkeypatch.setenv("TOY", behaviour)
        return Path(__file__).with_name("toy_train.py")

    return choose


@pytest.fixture
def workbench():
    """Runs the `workbench` command in a subprocess."""

    def run(*arguments, python_options=()):
        command = [sys.executable, *python_options, "-m", "workbench", *map(str, arguments)]
        return subprocess.run(command, capture_output=True, text=True, timeout=900, check=False)

    return run
