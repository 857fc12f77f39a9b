from pathlib import Path

import pytest

from workbench import Spec
from workbench.errors import UserError
from workbench.presets import STARTER
from workbench.spec import with_settings


@pytest.mark.parametrize(
    ("values", "words"),
    [
        ({"stratgy": "ddp"}, "Unknown key 'stratgy'. Did you mean 'strategy'"),
        ({"strategy": "zero4"}, "'zero2' or 'zero3'"),
        ({"batch_size": 0}, "greater than 0"),
        ({"learning_rate": float("nan")}, "learning_rate cannot be nan"),
    ],
)
def test_a_mistake_is_explained(values, words):
    with pytest.raises(UserError, match=words):
        Spec(**values)


def test_survives_toml(tmp_path):
    spec = STARTER.replace(
        prompt='a "b"\n{c}\\ 日本', devices=[1, 0], test={"de": "x", "ro": ["a", "b"]}, compile=False
    )
    spec.save(tmp_path / "spec.toml")
    assert Spec.load(tmp_path / "spec.toml") == spec


def test_a_relative_path_is_found_beside_the_spec(tmp_path):
    (tmp_path / "rows.csv").touch()
    (tmp_path / "spec.toml").write_text('train = "rows.csv"\nmodel = "org/name"')
    spec = Spec.load(tmp_path / "spec.toml")
    assert (Path(spec.train), spec.model) == (tmp_path / "rows.csv", "org/name")


def test_settings_are_read_as_their_key_needs():
    typed = ["devices=0,1", "text=a, b", "prompt=1", "offload=none", "max_steps=none", "model_overrides.n_layer=3"]
    spec = with_settings(STARTER, typed)
    assert (spec.devices, spec.text, spec.prompt, spec.offload, spec.max_steps) == (
        [0, 1],
        ["a", "b"],
        "1",
        "none",
        None,
    )
    assert spec.model_overrides == STARTER.model_overrides | {"n_layer": 3}
