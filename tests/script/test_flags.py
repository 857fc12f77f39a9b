"""A script's flags: each is described, and each takes effect or is refused."""

import ast
import re
import subprocess
import sys

import pytest
from support.jobs import Result, before_main, values, write_script
from support.launching import Launch, environment

from workbench.presets import STARTER

# The script, its flags, and the words of the refusal.
REFUSED = [
    ("starter", "--precision bf16", "precision fp32 only"),
    ("starter", "--schedule cubic", "schedule linear or cosine or constant only"),
    ("starter", "--lr 0.1", "unrecognized arguments"),
    ("starter", "--epochs 3", "--epochs has no effect while max_steps is 500"),
    ("starter", "--max-steps 0", "--max-steps must be above 0"),
    ("starter", "--max-steps 1.5", "--max-steps takes int | None"),
    ("starter", "--train rows.jsonl", "--train names a json file"),
    ("starter", '--model-overrides {"n_layers":1}', "no key 'n_layers'"),
    ("starter", "--devices 2", "--devices asks for 2, but torchrun has started 1"),
    ("starter", "--micro-batch-size 5", "must divide each device's 16 rows of the batch, as 4 does"),
    ("starter", "--max-rows 20 --eval-every 1", "There are no validation rows, so eval_every has no effect"),
    ("regression", "--target other", "'other' is not read"),
    ("regression", "--prompt {text}?", "must be a prefix"),
    ("documents", "--prompt Say:", "must be a template"),
    ("documents", "--average uniform_soup", "needs --keep-best 2 or more"),
    ("documents", "--validation-share 0", "so keep_best has no effect"),
    ("documents", "--metric accuracy", "metric loss or perplexity only"),
    ("prefix_lm", "--sync-path=", "--sync-path cannot be empty"),
    ("answers", "--quantize none", "quantize int8 or nf4 only"),
    ("answers", '--test {"other":"a.jsonl"}', "no test set 'other'"),
    ("prefix_lm", "--offload all", "Only zero3 can offload the weights"),
]
OWN_FIELD = "    # One's own, in %.\n    extra: tuple[int, int] = (1, 2)\n    seed: int"


@pytest.fixture(scope="module")
def ended(scripts, tiny, tmp_path_factory):
    """The folder, and all that each command said."""
    folder = tmp_path_factory.mktemp("flags")
    (folder / "mine.txt").write_text("abc\n" * 64)
    own = folder / "own.py"
    own.write_text(scripts["starter"].read_text().replace("    seed: int", OWN_FIELD))
    shows_tokenizer = before_main("def train(run):\n    raise SystemExit(run.cfg.tokenizer)")
    (folder / "shows.py").write_text(shows_tokenizer(scripts["documents"].read_text()))
    commands = {flags: [scripts[name], *flags.split()] for name, flags, _ in REFUSED} | {
        "mine": [scripts["starter"], "--train", folder / "mine.txt", "--max-steps", "1", "--max-length", "16"],
        "model": [folder / "shows.py", "--model", tiny["gpt2"]],
        "help": [own, "--help"],
    }
    jobs = [[*command, "--out", folder / str(number)] for number, command in enumerate(commands.values())]
    launch = Launch(folder, jobs)
    exits = dict(zip(commands, launch.exits(), strict=True))
    return {name: (Result(job[-1]), exits[name]) for name, job in zip(commands, jobs, strict=True)}, launch.output


@pytest.mark.parametrize(("flags", "words"), [case[1:] for case in REFUSED])
def test_a_flag_that_would_have_no_effect_is_refused(ended, flags, words):
    (result, exit_code), output = ended[0][flags], ended[1]
    assert words in (output if exit_code == 2 else exit_code)  # argparse prints its own.
    assert not (result.folder / "events.jsonl").exists() or not result.events("start")


def test_a_script_with_the_default_data_trains_on_the_file_that_a_flag_names(ended):
    assert values(ended[0]["mine"][0].finished(), "start", "train_rows") == [256 // 16]


def test_the_tokenizer_follows_the_model(ended, tiny):
    assert ended[0]["model"][1] == tiny["gpt2"]


def test_help_describes_every_flag_also_ones_own(ended, scripts):
    text = " ".join(ended[1].split("options:")[-1].split())
    (config,) = (
        node for node in ast.parse(scripts["starter"].read_text()).body if getattr(node, "name", "") == "Config"
    )
    for field in config.body[1:]:
        assert re.search(rf"--{field.target.id.replace('_', '-')} \[?(JSON|TEXT)\]? (?!Default:)[A-Z]", text), (
            field.target.id
        )
    assert "--extra JSON One's own, in %. Default: (1, 2)" in text


def test_runs_under_plain_python_with_flags_and_no_deprecation_warning(tmp_path):
    script = write_script(STARTER.replace(activation_checkpointing=True, compile=False, precision="fp32"), tmp_path)
    flags = ["--out", "run", "--devices", "2", "--max-steps", "2", "--max-rows", "100", "--learning-rate", "1e-2"]
    options = {"cwd": tmp_path, "env": environment(CUDA_VISIBLE_DEVICES=""), "capture_output": True, "text": True}
    done = subprocess.run([sys.executable, script, *flags], **options, check=False)
    assert done.returncode == 0, done.stderr
    result = Result(tmp_path / "run")
    assert (result.series("step"), result.series("learning_rate")[0]) == ([1, 2], 1e-2)
    assert result.events("start")[0]["world_size"] == 2
    # torchao warns of itself when transformers imports it.
    assert [line for line in done.stderr.splitlines() if "deprecated" in line and "register_constant" not in line] == []
