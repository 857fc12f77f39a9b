"""What the form's boxes suggest, and the files that are dropped on it."""

import os
from pathlib import Path

import pytest

from workbench import Spec
from workbench.errors import UserError
from workbench.presets import MODEL_SIZES, PRESETS
from workbench.ui.setup import suggestions
from workbench.ui.setup.uploads import Upload


def test_every_pretrained_model_of_a_preset_has_a_size():
    assert MODEL_SIZES.keys() == {spec.model for spec in [Spec(), *PRESETS.values()] if spec.init == "pretrained"}


def test_a_folder_is_browsed_whatever_it_holds():
    Path("data/inner").mkdir(parents=True)
    Path("data/Rows.csv").write_text("x" * 2048)
    Path("data/.hidden").touch()
    Path("data/broken").symlink_to("nowhere")
    Path(os.fsdecode(b"data/caf\xe9.csv")).touch()

    def offered(typed):
        return [(item["value"], item.get("detail")) for item in next(suggestions.paths(typed))["items"]]

    assert offered("data/") == [("data/", None), ("", None), ("data/Rows.csv", "2 KiB"), ("data/inner/", "")]
    assert offered("data/row") == [("data/Rows.csv", "2 KiB")]
    assert offered("nowhere/") == offered("\0/") == []


def test_an_upload_appears_only_when_whole_and_overwrites_nothing():
    def upload(content):
        file = Upload("../rows.csv", len(content))
        assert file.add(0, content[:1]) is None
        return file.add(1, content[1:]).name

    assert [upload(b"one"), upload(b"two"), upload(b"one")] == ["rows.csv", "rows-2.csv", "rows.csv"]
    broken = Upload("other.csv", 9)
    with pytest.raises(UserError, match="Drop the file again"):
        broken.add(3, b"abc")
    del broken
    assert {file.name: file.read_text() for file in Path().glob("*.csv")} == {"rows.csv": "one", "rows-2.csv": "two"}
