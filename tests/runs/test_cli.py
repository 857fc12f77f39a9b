import subprocess
import sys
from pathlib import Path

import pytest

from workbench import Run, Spec
from workbench.presets import STARTER


def workbench(*arguments, python_options=()):
    command = [sys.executable, *python_options, "-m", "workbench", *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, timeout=600, check=False)


def test_a_spec_is_exported_and_trained_without_loading_the_notebook_or_torch():
    STARTER.save("job.toml")
    settings = ["--set", "max_steps=3", "--set", "max_rows=300"]

    exported = workbench("export", "job.toml", "-o", "exported.py", *settings)
    trained = workbench("run", "job.toml", "--out", "out", *settings, python_options=["-X", "importtime"])

    assert exported.returncode == 0, exported.stderr
    assert trained.returncode == 0, trained.stdout
    assert "step 3/3" in trained.stdout
    assert Path("out/train.py").read_text() == Path("exported.py").read_text()
    assert Spec.load("out/spec.toml") == STARTER.replace(max_steps=3, max_rows=300)
    assert Path("out/model/config.json").exists()
    imported = {line.rpartition("|")[2].strip() for line in trained.stderr.splitlines()}
    assert "typer" in imported
    assert not imported & {"torch", "ipywidgets", "anywidget", "plotly", "jupyter_server", "nbformat", "IPython"}


def test_a_failed_run_exits_1_with_its_error(toy):
    result = workbench("run", toy("raise"))
    assert result.returncode == 1
    assert "ValueError: rank one's own error" in result.stdout


def test_a_detached_run_is_listed_read_stopped_and_watched(toy, until):
    run = Run(workbench("run", toy(), "--detach").stdout.strip())
    name = run.folder.name
    until(lambda: len(run.metrics))

    assert workbench("ls").stdout.splitlines()[1].split()[:2] == [name, "running"]
    assert "rank 0 of 2" in workbench("logs", name).stdout
    assert workbench("stop", name).returncode == 0
    assert run.status == "stopped"
    watched = workbench("watch", run.folder)
    assert "accuracy 0.7500" in watched.stdout
    assert watched.returncode == 1


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["run", "missing.toml"], "Cannot read the spec"),
        (["run", "missing.py"], "Cannot read the script"),
        (["run", "mine.py", "--set", "seed=1"], "Edit the Config class"),
        (["export", "job.toml", "--set", "stratgy=fsdp"], "Did you mean 'strategy'"),
        (["run", "job.toml", "--set", "strategy=ddp", "--set", "offload=all"], "ffload"),
        (["stop", "[bold]nothing"], "There is no run '[bold]nothing'"),
    ],
)
def test_a_mistake_gives_one_message_and_exit_code_2(arguments, message):
    STARTER.save("job.toml")
    result = workbench(*arguments)
    assert result.returncode == 2
    assert message in result.stderr
    assert "Traceback" not in result.stderr
