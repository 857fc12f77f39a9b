"""Any text in any field survives TOML and the script unchanged, and never alters the script's syntax tree."""

import ast
import os
from functools import cache

from hypothesis import HealthCheck, assume, example, given, settings
from hypothesis import strategies as st

from workbench import Spec
from workbench.data.facts import DataFacts, Split
from workbench.errors import UserError
from workbench.script.job import Job
from workbench.script.render import render

PLAIN = "plain words"
SHAPES = [lambda text: {text: {text: [text]}}, lambda text: {text: text}, lambda text: [text, text], lambda text: text]
SYNTAX = ['"', "'", '"""', "'''", "\\", "\n", "\r", "\x00", "#", "{", "}", "{0}", "%s", " = ", "]", "\u2028", "\u202e"]
SYNTAX += ["\x0c", "\x85", "\\N{x}", "cfg.seed", "\n# ///\n", "\nimport os\n", "\n    x = f()\n    return x", "x" * 130]
texts = st.lists(st.text(min_size=1) | st.sampled_from(SYNTAX), min_size=1, max_size=5).map("".join)
seeded = settings(derandomize=True, database=None, deadline=None, suppress_health_check=list(HealthCheck))
# Every optional part that reads a text is on.
SETTLED = Spec(
    task="seq2seq", strategy="zero3", offload="nvme", precision="bf16", devices=1, micro_batch_size=1, max_length=8,
    max_target_length=8, learning_rate=1e-3, compile=False, activation_checkpointing=False, generate=True,
)  # fmt: skip


def takes(key, value):
    try:
        return getattr(Spec(**{key: value}), key) == value
    except UserError:
        return False


# Found by trial, so that a new field is covered without being listed.
FIELDS = {key: shape for key in Spec.model_fields for shape in SHAPES[::-1] if takes(key, shape(PLAIN))}


def spec_with(text):
    values = {key: shape(text) for key, shape in FIELDS.items()}
    return SETTLED.replace(**{key: value for key, value in values.items() if takes(key, value)})


def script_with(text):
    """The columns, the labels and the files' names come from the data, and are the user's text too."""
    split = Split([text, text], {"reader": "csv", "separator": text, "convert": {text: "text"}}, 1)
    data = DataFacts("seq2seq", "answers", [text], text, split, split, {text: split}, [text], [], {text: 1}, [])
    return ast.parse(render(Job(spec_with(text), data)))


@cache
def plain_script():
    return [(type(node), getattr(node, "value", None)) for node in ast.walk(script_with(PLAIN))]


def test_the_fields_that_take_text_are_found():
    assert {"model", "prompt", "text", "test", "sync_path", "model_overrides", "deepspeed", "sheet"} <= FIELDS.keys()


@settings(seeded, max_examples=100)
@given(texts)
def test_survives_toml(tmp_path, text):
    assume(not os.path.exists(tmp_path / text) and text[0] != "~")  # noqa: PTH110 - such a path is made absolute
    spec = spec_with(text)
    spec.save(tmp_path / "spec.toml")
    assert Spec.load(tmp_path / "spec.toml") == spec


@settings(seeded, max_examples=25)
@given(texts)
@example("".join(SYNTAX))
def test_is_only_ever_a_literal_of_the_script(text):
    assume(text != "bytes" and all(takes(key, shape(text)) for key, shape in FIELDS.items()))
    nodes = list(ast.walk(script_with(text)))
    assert [type(node) for node in nodes] == [kind for kind, _ in plain_script()]
    constants = [
        (node.value, value) for node, (kind, value) in zip(nodes, plain_script(), strict=True) if kind is ast.Constant
    ]
    assert all(found == (text if plain == PLAIN else plain) for found, plain in constants)
    assert sum(plain == PLAIN for _, plain in constants) > 25
