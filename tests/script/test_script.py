"""The script as generated: clean, standalone, and holding only what was chosen."""

import ast
import re
import subprocess
import sys
import time
import tomllib
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from workbench import Spec, plan
from workbench.presets import STARTER
from workbench.script.render import RANGES

ROOT = Path(__file__).parents[2]


@pytest.mark.parametrize(
    "check",
    [
        ["ruff", "check", "--isolated", "--no-cache", "--target-version=py311"],
        # With the project's settings, so that what `make check` has learnt of torch is not worked out again.
        pytest.param(
            ["mypy", "--config-file", ROOT / "pyproject.toml", "--cache-dir", ROOT / ".mypy_cache"],
            marks=pytest.mark.slow,
        ),
    ],
    ids=["ruff", "mypy"],
)
def test_is_clean_as_generated(scripts, check):
    done = subprocess.run(
        [sys.executable, "-m", *check, *scripts.values()], capture_output=True, text=True, check=False
    )
    assert done.returncode == 0, done.stdout + done.stderr


def test_holds_only_what_was_chosen(scripts):
    starter = scripts["starter"].read_text()
    for word in ("deepspeed", "fully_shard", "peft", "torch.compile(", "LossScale", "read_csv", "keep_best"):
        assert word not in starter
    assert not re.search("nvme_path|sync_path|Mirror", starter)
    assert '"s3fs"' in scripts["prefix_lm"].read_text()
    assert "torchrun --nnodes 2 --nproc-per-node 1 --node-rank" in scripts["prefix_lm"].read_text()
    assert "deepspeed" in scripts["pooled"].read_text()
    assert "fully_shard" not in scripts["pooled"].read_text()


def test_names_its_requirements_and_needs_no_workbench(scripts):
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    needs = project["dependencies"] + project["optional-dependencies"]["fp8"]
    assert {name + versions for name, versions in RANGES.items()} <= {line.partition(";")[0] for line in needs}
    for path in scripts.values():
        text = path.read_text()
        header = tomllib.loads(re.sub(r"(?m)^# ", "", text.split("# /// script\n")[1].split("# ///")[0]))
        named = {re.match(r"\w+", line)[0] for line in header["dependencies"]}
        imported = set(re.findall(r"(?m)^(?:from|import) (\w+)", text)) - sys.stdlib_module_names
        assert imported <= named
        assert '# mypy: disable-error-code="import-untyped"' in text
        assert "workbench" not in named


@pytest.mark.parametrize(
    "text", ['"""\nimport os\n"""', "{0} {text!r} %s \\", "'; x = '\r\x00\u202e\U0001f600 # \\N{x}"]
)
def test_a_users_text_is_only_ever_a_literal(tiny, rows_file, text):
    def constants_and_shape(prompt):
        tree = ast.parse(
            plan(Spec(model=tiny["bert"], train=rows_file(24), text="text", target="label", prompt=prompt)).script
        )
        nodes = list(ast.walk(tree))
        return [node.value for node in nodes if isinstance(node, ast.Constant)], [type(node) for node in nodes]

    constants, shape = constants_and_shape(text)
    assert constants.count(text) == 1
    assert shape == constants_and_shape("plain")[1]


def test_threads_can_make_scripts_at_once():
    class Garbage:
        """Each collection lets the other threads run, as any finalizer in Python may."""

        def __init__(self):
            self.cycle = self

        def __del__(self):
            time.sleep(0)
            if not scripts:
                Garbage()

    scripts = []
    Garbage()
    with ThreadPoolExecutor(3) as pool:
        scripts += pool.map(lambda seed: plan(STARTER.replace(seed=seed)).script, range(12))
    assert len(set(scripts)) == 12
