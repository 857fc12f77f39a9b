"""Updating a user's TOML file."""

import codecs
from pathlib import Path

import pytest

from workbench import Spec
from workbench.presets import PRESETS
from workbench.ui.setup.spec_file import write_spec

MINE = '''# My job.
model = 'gpt2'   # Small.
prompt = """Not a
# comment"""
learning_rate = 1E-4 # From the sweep.
max_steps = 1_000  # For now.
text = [
  "a",  # The premise.
  "b",
]

# Kept tiny.
[model_overrides]
n_layer = 2  # Or 4.
n_head = 2  # Must divide the width.
'''


def test_only_what_differs_is_rewritten():
    file = Path("job.toml")
    file.write_text(MINE)
    spec = Spec.load(file).replace(learning_rate=0.5, seed=3, model_overrides={"n_layer": 4, "n_head": 2})
    write_spec(spec, file)
    assert Spec.load(file) == spec
    expected = MINE.replace("1E-4", "0.5").replace("layer = 2", "layer = 4").replace(",\n]\n", ",\n]\nseed = 3\n")
    assert file.read_text() == expected


@pytest.mark.parametrize("spec", [Spec(), *PRESETS.values(), Spec(deepspeed={"a": {"b": [1]}}, test=["x", "y"])])
def test_no_comment_is_lost_whatever_is_saved(spec):
    file = Path("job.toml")
    file.write_text(MINE)
    write_spec(spec, file)
    assert Spec.load(file) == spec
    comments = ["My job", "Small", "From the sweep", "For now", "The premise", "Kept tiny", "Or 4", "Must divide"]
    assert [file.read_text().count(f"# {comment}") for comment in comments] == [1] * len(comments)


def test_a_file_from_windows_stays_one_and_a_link_stays_a_link():
    Path("real.toml").write_bytes(codecs.BOM_UTF8 + "# Café.\r\nseed = 1\r\n".encode())
    Path("job.toml").symlink_to("real.toml")
    write_spec(Spec(seed=2, epochs=3), Path("job.toml").absolute())
    assert Path("real.toml").read_bytes() == codecs.BOM_UTF8 + "# Café.\r\nseed = 2\r\nepochs = 3\r\n".encode()
    assert Path("job.toml").is_symlink()


def test_paths_name_the_same_files_from_the_files_own_folder():
    Path("jobs").mkdir()
    for name in ("rows.csv", "jobs/rows.csv"):
        Path(name).touch()
    file = Path("jobs/job.toml").absolute()
    write_spec(Spec(train="rows.csv", validation="jobs/rows.csv"), file)
    loaded = Spec.load(file)
    assert (loaded.train, loaded.validation) == (str(Path.cwd() / "rows.csv"), str(Path.cwd() / "jobs/rows.csv"))
    assert 'validation = "rows.csv"' in file.read_text()
