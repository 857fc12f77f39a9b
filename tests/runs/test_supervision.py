"""Real launches through the supervisor and torchrun."""

import json
import os
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil
import pytest

from workbench import Run, launch, list_runs
from workbench.errors import UserError
from workbench.runs.processes import Crew
from workbench.runs.stopping import stop_harder


@pytest.fixture
def training(toy, until):
    def start(behaviour=""):
        run = launch(toy(behaviour))
        until(lambda: len(run.metrics) and len(Crew.of(run.folder).ranks) == 2)
        return run, Crew.of(run.folder)

    return start


def last_event(run):
    return json.loads((run.folder / "events.jsonl").read_text().splitlines()[-1])


def is_gone(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def test_two_launches_at_once_both_run_and_record_themselves(toy, monkeypatch):
    monkeypatch.setenv("HF_TOKEN", "hf_never_written_down")
    script = toy("short")
    with ThreadPoolExecutor() as pool:
        runs = list(pool.map(launch, [script, script]))

    assert [run.wait(180).status for run in runs] == ["finished", "finished"]
    assert len(set(runs)) == 2
    assert set(list_runs()) == set(runs)
    run = runs[0]
    assert Run(run.folder.name) == run
    assert run.metrics.step.tolist() == [1, 2, 3]
    assert (run.folder / "train.py").read_text() == script.read_text()
    assert f"rank 1 of 2 in {Path.cwd()}" in (run.folder / "output.log").read_text()
    record = json.loads((run.folder / "run.json").read_text())
    assert record["format"] == 1
    assert "torch" in record["versions"]
    assert not any("hf_never" in file.read_text() for file in run.folder.iterdir())


def test_stop_lets_the_ranks_end_by_themselves_and_leaves_no_orphan(training):
    run, crew = training("helper")
    helpers = [int(file.read_text()) for file in run.folder.glob("helper-*")]
    with pytest.raises(TimeoutError):
        run.wait(timeout=0)

    run.stop()

    assert run.status == "stopped"
    assert '"eval"' in (run.folder / "events.jsonl").read_text()
    assert len(helpers) == 2
    assert all(map(is_gone, [*helpers, crew.torchrun.pid, *(rank.pid for rank in crew.ranks)]))


def test_a_second_stop_kills(training):
    run, crew = training("deaf")
    stop_harder(run.folder)
    assert run.status == "stopping"

    run.stop()

    assert run.status == last_event(run)["status"] == "stopped"
    assert all(is_gone(rank.pid) for rank in crew.ranks)


@pytest.mark.parametrize("wait_for_ranks", [False, True])
def test_stop_before_the_first_step(toy, until, wait_for_ranks):
    run = launch(toy("slow start"))
    until(lambda: not wait_for_ranks or (run.folder / "events.jsonl").exists())

    run.stop()

    assert run.status == "stopped"
    assert run.metrics.empty


def test_an_error_on_another_rank_is_the_one_reported(toy):
    run = launch(toy("raise")).wait(180)

    assert run.status == "failed"
    assert last_event(run)["error"].startswith("ValueError: rank one's own error")
    assert "rank one's own error" in repr(run)


def test_a_killed_rank_fails_the_run_and_names_memory(training):
    run, crew = training()
    (run.folder / "peer-lost").touch()
    crew.ranks[1].kill()

    assert run.wait(180).status == "failed"
    assert "Rank 1 was killed by SIGKILL" in last_event(run)["error"]
    assert "memory" in last_event(run)["error"]


def test_a_killed_torchrun_leaves_no_rank(training):
    run, crew = training()
    crew.torchrun.kill()

    assert run.wait(180).status == "failed"
    assert last_event(run)["error"] == "torchrun was killed by signal 9."
    assert all(is_gone(rank.pid) for rank in crew.ranks)


def test_a_run_goes_on_without_its_supervisor_and_can_still_be_stopped(training, until):
    run, crew = training()
    crew.supervisor.kill()
    until(lambda: is_gone(crew.supervisor.pid))
    assert run.status == "running"

    run.stop()

    assert run.status == "stopped"


def test_a_run_outlives_its_callers_group_and_descendants(toy, until):
    code = f"import time, workbench; print(workbench.launch({str(toy())!r}).folder, flush=True); time.sleep(600)"
    with subprocess.Popen([sys.executable, "-c", code], stdout=subprocess.PIPE, start_new_session=True) as kernel:
        run = Run(kernel.stdout.readline().decode().strip())
        descendants = psutil.Process(kernel.pid).children(recursive=True)
        os.killpg(kernel.pid, signal.SIGKILL)

    assert descendants == []
    until(lambda: len(run.metrics) > 3)
    assert run.status == "running"


LISTENER = """
import psutil, torch.distributed

class Config:
    devices: int = 2

torch.distributed.init_process_group("gloo")
torch.distributed.barrier()
for process in (psutil.Process(), psutil.Process().parent()):
    for socket in process.net_connections():
        if socket.status == "LISTEN":
            print(f"listens on {socket.laddr.ip}\\n", end="")
torch.distributed.barrier()
"""


def test_a_run_listens_on_loopback_only():
    Path("listener.py").write_text(LISTENER)
    run = launch("listener.py").wait(180)

    assert run.status == "finished"
    lines = [line for line in (run.folder / "output.log").read_text().splitlines() if line.startswith("listens")]
    assert len(lines) >= 4
    assert set(lines) <= {"listens on 127.0.0.1", "listens on ::1"}


@pytest.mark.parametrize(
    ("script", "message"),
    [
        ("def broken(:\n", "line 1"),
        ("class Config:\n    devices: int = 0\n", "Config.devices is 0"),
        ("class Config:\n    devices: int = count()\n", r"Config.devices is count\(\)"),
    ],
)
def test_a_script_that_cannot_start_is_refused_before_it_gets_a_folder(script, message):
    Path("mine.py").write_text(script)
    with pytest.raises(UserError, match=message):
        launch("mine.py")
    assert not Path("runs").exists()


def test_a_folder_in_use_is_left_alone(toy):
    Path("mine").mkdir()
    Path("mine/train.py").write_text("precious")
    with pytest.raises(UserError, match="already in use"):
        launch(toy(), out="mine")
    assert [file.read_text() for file in Path("mine").iterdir()] == ["precious"]
