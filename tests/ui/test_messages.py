"""The planner's messages, in the form's words."""

import ast
import re
from pathlib import Path

import pytest

import workbench
from workbench import Spec
from workbench.ui.messages import as_plain_text, in_parts


@pytest.mark.parametrize(
    ("message", "shown"),
    [
        ("Or set must_fit to false.", "Or set Must fit to No."),
        ('Set init = "random" to train.', "Set Weights to Random to train."),
        ("With must_fit = false it runs.", "With Must fit set to No it runs."),
        ("Use strategy zero2, or set offload to none.", "Use Strategy ZeRO-2, or set Offload to None."),
        ("Set tuning to lora or ia3.", "Set Tuning to LoRA or IA3."),
        ("Change text or target. Unset gpu.", "Change Text columns or Target column. Reset Plan for."),
        ("seed cannot be 'max_length'.", "Seed cannot be 'max_length'."),
        ("Run `hf auth login`.", "Run hf auth login."),
        # Ordinary words, and the user's own names, stay as they are.
        *[
            (text, text)
            for text in (
                "The model reads the text of each test row.",
                "a.csv has no column 'x'. Its columns are: max_length, lora.",
                "Cannot get someone/lora-model or data/max_rows.csv.",
                "zero_optimization.stage and activation_checkpointing.cpu_checkpointing",
            )
        ],
    ],
)
def test_keys_and_values_become_labels(message, shown):
    assert as_plain_text(in_parts(message)) == shown


def test_a_file_that_exists_becomes_a_link():
    for name in ("a.csv", "my data.csv"):
        Path(name).touch()
    spaced = str(Path("my data.csv").absolute())
    parts = in_parts(f"a.csv, line 3: unlike b.csv and {spaced}.", [spaced])
    assert [part["text"] for part in parts if "path" in part] == ["a.csv", "my data.csv"]


def test_no_message_of_the_planner_shows_a_key_or_a_backtick():
    keys = re.compile(rf"`|(?<![\w.])({'|'.join(key for key in Spec.model_fields if '_' in key)})\b(?!\.\w)")
    package, checked = Path(workbench.__file__).parent, 0
    for file in (file for folder in ("planning", "data", "models") for file in (package / folder).rglob("*.py")):
        nodes = list(ast.walk(ast.parse(file.read_text())))
        inner = [node.value for node in nodes if isinstance(node, ast.Expr)]
        inner += [piece for node in nodes if isinstance(node, ast.JoinedStr) for piece in node.values]
        for node in set(nodes) - set(inner):
            pieces = node.values if isinstance(node, ast.JoinedStr) else [node] * isinstance(node, ast.Constant)
            text = "".join(str(piece.value) if isinstance(piece, ast.Constant) else "X" for piece in pieces)
            if text.count(" ") > 2 and keys.search(text):
                checked += 1
                assert not keys.search("".join(part for part in in_parts(text) if isinstance(part, str))), text
    assert checked > 50
