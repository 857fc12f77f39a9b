from pathlib import Path

import pytest


@pytest.fixture
def toy(monkeypatch):
    """The path of toy_train.py, set to show one fault."""

    def choose(behaviour=""):
        monkeypatch.setenv("TOY", behaviour)
        return Path(__file__).with_name("toy_train.py")

    return choose
