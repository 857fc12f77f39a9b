"""Reading run folders: whole, half written and damaged."""

import json
import os
import socket
from pathlib import Path

import pytest

from workbench import Run, list_runs
from workbench.errors import UserError
from workbench.runs import events, log
from workbench.runs.folder import claim
from workbench.runs.summary import summarize

HISTORY = [
    {"event": "phase", "time": 1, "message": "Tökenizing"},
    {"event": "start", "time": 2, "total_steps": 10},
    {"event": "step", "time": 50, "step": 1, "loss": 2.0},
    {"event": "step", "time": 53, "step": 2, "loss": None},
]


def lines(history):
    return "".join(json.dumps(event, ensure_ascii=False) + "\n" for event in history).encode()


def write(name, **files):
    folder = Path("runs", name)
    folder.mkdir(parents=True)
    for stem, content in files.items():
        (folder / {"events": "events.jsonl", "run": "run.json", "processes": "processes.json"}[stem]).write_bytes(
            content
        )
    return folder


def test_the_reader_takes_any_cut_of_its_file():
    content, path = lines(HISTORY), Path("events.jsonl")
    for cut in range(len(content) + 1):
        reader = events.EventReader(path)
        path.write_bytes(content[:cut])
        first = list(reader.read())
        path.write_bytes(content)
        assert first + list(reader.read()) == HISTORY


def test_an_end_is_readable_after_half_a_line():
    folder = write("cut", events=lines(HISTORY) + b'{"event": "st')
    events.append(folder / "events.jsonl", "end", step=2, status="failed", error="Killed.")
    assert Run("cut").status == "failed"
    assert Run("cut").metrics.step.tolist() == [1, 2]


def test_time_left_leaves_out_the_wait_for_the_first_step():
    progress = events.Progress()
    for event in HISTORY:
        progress.add(event)
    assert progress.seconds_left == 8 * 3
    assert progress.phase == ""


def test_a_long_run_is_summed_up_from_its_two_ends():
    steps = [{"event": "step", "step": step, "loss": 0.5} for step in range(1, 20_001)]
    folder = write("long", events=lines([*HISTORY[:2], *steps, {"event": "end", "status": "finished"}]))
    summary = summarize(folder)
    assert (summary.status, summary.step, summary.total_steps, summary.loss) == ("finished", 20_000, 10, "0.5000")


def test_a_script_started_by_hand_runs_until_it_goes_silent():
    folder = write("by-hand", events=lines(HISTORY))
    assert Run(folder).status == "running"
    with pytest.raises(UserError, match="Ctrl-C"):
        Run(folder).stop()
    os.utime(folder / "events.jsonl", (0, 0))
    assert Run(folder).wait().status == "unknown"


def test_a_reused_process_id_is_not_taken_for_the_run():
    record = {"host": socket.gethostname(), "supervisor": {"pid": os.getpid(), "started": 1}}
    run = Run(write("rebooted", events=lines(HISTORY), run=json.dumps(record).encode()))
    assert run.status == "failed"
    assert "vanished" in repr(run)


def test_damaged_folders_break_nothing_else():
    here = json.dumps({"host": socket.gethostname(), "supervisor": [], "created": "never"}).encode()
    nonsense = [[], {"event": 1}, {"event": "step"}, {"event": "step", "step": 1, "loss": "x", "memory": 3}]
    write("sound", events=lines([*HISTORY, {"event": "end", "status": "finished"}]))
    write("binary", events=b"\xff\x00\n" + b"[" * 100_000 + b"\n", run=b"\xff{")
    write("mistyped", events=lines([*nonsense, {"event": "end", "status": []}]), run=here, processes=b'{"ranks": 4}')
    write("empty")
    Path("runs/stray.txt").touch()

    statuses = {summary.name: summary.status for summary in (summarize(run.folder) for run in list_runs())}

    assert statuses == {"sound": "finished", "binary": "running", "mistyped": "failed"}


def test_a_mistyped_name_gets_the_nearest():
    write("gpt2-1", events=b"")
    with pytest.raises(UserError, match="Did you mean 'gpt2-1'"):
        Run("gtp2-1")


def test_a_name_stays_inside_the_runs_folder():
    assert claim(None, "../../elsewhere") == Path("runs/elsewhere-1").absolute()


INTERLEAVED = """\
[rank0]: Traceback (most recent call last):
[rank1]: Traceback (most recent call last):
[rank1]:   File "train.py", line 3, in <module>
[rank0]:   File "train.py", line 9, in <module>
[rank0]: RuntimeError: Connection closed by peer [127.0.0.1]:39638.
[rank1]: KeyError: 'caught'

[rank1]: During handling of the above exception, another exception occurred:

[rank1]: Traceback (most recent call last):
[rank1]:   File "train.py", line 5, in <module>
[rank1]: \x1b[35mtorch.OutOfMemoryError\x1b[0m: CUDA out of memory.
[rank1]: Tried to allocate 2 GiB.
W0101 07:04:39.809000 6233 api.py:1028] Sending process 6235 closing signal SIGTERM
Rank 1 exited with code 1.
"""


def test_the_first_real_error_is_found_among_the_ranks():
    Path("log").write_text(INTERLEAVED)
    assert log.first_exception(Path("log")) == "torch.OutOfMemoryError: CUDA out of memory.\nTried to allocate 2 GiB."


def test_an_exit_with_a_message_is_quoted():
    Path("log").write_text("No such column.\nE0101 07:04:39.8 1 api.py:1] failed\nRank 0 exited with code 1.\n")
    assert log.last_words(Path("log")) == "Rank 0 exited with code 1. The last output was: No such column."


def test_the_tail_keeps_only_the_last_state_of_a_progress_bar():
    Path("log").write_bytes(b"first\r\n 10%\r 50%\r100%\n")
    assert log.tail(Path("log")) == ["first", "100%"]
