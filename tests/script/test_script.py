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
from support.jobs import Result
from support.launching import Launch, environment
from support.tiny import write_rows

from workbench import Spec, export
from workbench.planning import plan
from workbench.presets import STARTER
from workbench.script.assemble import RECIPE, read_module
from workbench.script.render import RANGES

ROOT = Path(__file__).parents[2]


@pytest.fixture(scope="module")
def scripts(tiny, rows_file, tmp_path_factory):
    folder, rows = tmp_path_factory.mktemp("scripts"), rows_file(24)
    chat = [{"messages": [{"role": "user", "content": "a"}, {"role": "assistant", "content": "b"}]}]
    (folder / "table.csv").write_text("text;score\n" + "".join(f"row {n};{n},5\n" for n in range(30)))
    table = Spec(model=tiny["bert"], train=rows, text="text", target="label")
    answers = table.replace(model=tiny["t5"], target="answer", task="seq2seq")
    specs = {
        "starter": STARTER,
        "classifier": table.replace(strategy="fsdp", precision="bf16", validation=rows, tuning="bit_fit", patience=2),
        "pooled": table.replace(model=tiny["t5"], strategy="zero3", offload="nvme", tuning="ia3_norm", keep_best=2),
        "regression": table.replace(
            train=folder / "table.csv",
            target="score",
            logger="csv",
            lr_decay=0.9,
        ),
        "translation": answers.replace(
            compile=True, precision="fp16", test=rows, keep_best=1, merge=True, tuning="lora"
        ),
        "prefix_lm": answers.replace(
            target="", strategy="zero2", activation_checkpointing=True, nodes=2, sync_path="s3://a/b"
        ),
        "answers": answers.replace(model=tiny["gpt2"], task="causal_lm", tuning="lora", quantize="nf4", test=rows),
        "documents": table.replace(model=tiny["llama"], target="", strategy="fsdp", keep_best=1, prompt="<{text}>"),
        "chat": Spec(model=tiny["llama"], train=write_rows(folder / "chat.jsonl", chat), generate=True),
    }
    return {name: export(spec, folder / f"{name}.py") for name, spec in specs.items()}


@pytest.mark.parametrize(
    "check",
    [
        ["ruff", "check", "--isolated", "--no-cache", "--target-version=py311"],
        # With the project's settings, so that what `make check` has learnt of torch is not worked out again.
        ["mypy", "--config-file", ROOT / "pyproject.toml", "--cache-dir", ROOT / ".mypy_cache"],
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
    for word in ("deepspeed", "fully_shard", "peft", "torch.compile(", "LossScale", "csv", "keep_best", "nvme_path"):
        assert word not in starter
    assert not re.search("sync_path|Mirror", starter)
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


def test_every_name_of_the_recipe_is_its_own_within_a_script():
    homes = {}
    for file in RECIPE.rglob("*.py"):
        path = ".".join(file.relative_to(RECIPE).with_suffix("").parts)
        for name in read_module(path).definitions.keys() - {"__all__"}:
            homes.setdefault(name, set()).add(file.parent)
    assert {name for name, folders in homes.items() if len(folders) > 1} == {"AutoModel"}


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


def test_runs_under_python_with_flags(scripts, tmp_path):
    flags = ["--out", "run", "--devices", "2", "--max-steps", "2", "--max-rows", "100", "--learning-rate", "1e-2"]
    command = [sys.executable, scripts["starter"], *flags]
    options = {"cwd": tmp_path, "env": environment(CUDA_VISIBLE_DEVICES=""), "capture_output": True, "text": True}
    done = subprocess.run(command, **options, check=False)
    assert done.returncode == 0, done.stderr
    result = Result(tmp_path / "run")
    assert (result.series("step"), result.series("learning_rate")[0]) == ([1, 2], 1e-2)
    assert result.events("start")[0]["world_size"] == 2


def test_code_that_datasets_hashes_names_no_library_module():
    for file in [*RECIPE.glob("reading/*.py"), *RECIPE.glob("encoding/**/*.py")]:
        assert set(re.findall(r"(?m)^import (\w+)", file.read_text())) <= sys.stdlib_module_names, file


@pytest.mark.slow
def test_a_flag_that_needs_other_code_is_refused(scripts, tmp_path):
    commands = [[scripts["starter"], "--precision", "bf16"], [scripts["regression"], "--target", "other"]]
    launch = Launch(tmp_path, commands)
    precision, target = launch.exits()
    assert (precision, "precision fp32 only" in launch.output) == (2, True)
    assert "is not read" in target
