"""The form's logic, which needs no browser."""

import re

import pytest

from workbench import Spec
from workbench.hardware import Gpu, Hardware
from workbench.presets import STARTER
from workbench.ui import assets, form
from workbench.ui.curves import Curve

LAPTOP = Hardware((), cores=4, memory=2**34)
SERVER = Hardware((Gpu("A100", 2**36, (8, 0)),) * 2, cores=32, memory=2**38)


def test_every_key_has_one_control():
    keys = [field["key"] for section in form.sections() for row in section["rows"] for field in row]
    assert sorted(keys) == sorted(Spec.model_fields)


@pytest.mark.parametrize(
    ("key", "value"),
    [
        *Spec(),
        *STARTER,
        *[("prompt", text) for text in ("translate: ", "none", "123", '"quoted"', "Q: {question}\nA:", " ", "日本語")],
        ("target", ""),
        ("target", "none"),
        ("text", ["premise", "hypothesis"]),
        ("text", ["a, b"]),
        ("text", ["1"]),
        ("devices", [0]),
        ("devices", [0, 2]),
        ("devices", 2),
        ("separator", "\t"),
        ("train", ["a.en", "a.ro"]),
        ("test", {"in domain": "a.csv", "pairs": ["a.en", "a.ro"]}),
        ("model_overrides", {"act": "gelu", "rope": {"factor": 2.0}, "tied": False}),
        ("compile", False),
        *[("learning_rate", rate) for rate in (1e-5, 6.25e-5, 0.002, 0.1 + 0.2, 1e30, 1234567.0)],
    ],
)
def test_a_value_survives_its_text_box(key, value):
    assert form.from_text(key, form.as_text(key, value)) == value


def test_only_what_this_machine_rules_out_is_disabled():
    on_laptop = form.values(Spec(strategy="ddp"), LAPTOP)
    assert on_laptop["precision"]["obstacles"]["fp16"]["disabled"]
    assert "GPU" in on_laptop["precision"]["obstacles"]["fp16"]["reason"][0]
    assert not on_laptop["offload"]["obstacles"]["all"]["disabled"]
    assert form.values(Spec(), SERVER)["precision"]["obstacles"].keys() == {"fp8"}


def test_an_unrelated_error_marks_no_choice():
    assert form.values(Spec(devices=3, batch_size=16), LAPTOP)["tuning"]["obstacles"] == {}


def test_downsampling_keeps_the_spikes_and_both_ends():
    curve = Curve(2000)
    for step in range(1, 100_001):
        curve.add(step, {31_337: 50.0, 70_001: -3.0, 5: None}.get(step, 1.0))
    trace = curve.trace()
    points = dict(zip(trace["x"], trace["y"], strict=True))
    assert 500 < len(points) <= 2001
    assert trace["x"] == sorted(points)
    assert (points[1], points[31_337], points[70_001], points[100_000]) == (1, 50, -3, 1)


def test_the_joined_modules_share_no_name():
    source = assets.module("workbench.js")
    names = re.findall(r"^(?:export )?(?:async )?(?:function|const|let) (\w+)", source, re.MULTILINE)
    assert "monitorView" in names
    assert len(names) == len(set(names))
    assert not re.search(r"^import ", source, re.MULTILINE)
