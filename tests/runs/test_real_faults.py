"""One real two-rank run, taken through every fault and resumed after each."""

import signal
import time

import pytest

from workbench import launch, plan
from workbench.presets import STARTER
from workbench.runs.control import request_save
from workbench.runs.folder import newest_checkpoint
from workbench.runs.launcher import start
from workbench.runs.processes import Crew, identify, living
from workbench.runs.record import Record
from workbench.runs.status import read_state

SPEC = STARTER.replace(devices=2, batch_size=4, max_steps=150, max_rows=600, eval_every=25, hang_timeout=15)
# The steps are slowed, so that the run lasts until the test has dealt with it.
FAULT = """
def learning_rate(cfg, step, total_steps, original=learning_rate):
    time.sleep(0 if Path("hurry").exists() else 0.5)
    if os.environ["RANK"] == "1" and Path("raise").exists():
        Path("raise").unlink()
        raise KeyError("rank one alone")
    return original(cfg, step, total_steps)

if __name__ == "__main__":"""


@pytest.mark.slow
def test_it_has_a_true_status_in_time_leaves_no_process_and_ends_as_an_unbroken_run(until, tmp_path):
    def kill_supervisor_and_rank(crew):
        crew.supervisor.kill()
        crew.ranks[0].kill()

    faults = [
        (lambda crew: crew.ranks[1].kill(), "Rank 1 was killed by SIGKILL", 30),
        (lambda crew: crew.torchrun.kill(), "torchrun was killed", 30),
        (lambda _: (tmp_path / "raise").touch(), "rank one alone", 30),
        (lambda crew: crew.ranks[1].send_signal(signal.SIGSTOP), "The run hung", SPEC.hang_timeout + 30),
        (kill_supervisor_and_rank, "Rank 0 was killed by SIGKILL", 30),
    ]
    run = start(plan(SPEC).checked_script().replace('\nif __name__ == "__main__":', FAULT), SPEC, predicted_memory=7)
    for cause, words, seconds in faults:
        launched, saved = Record.read(run.folder).launched, newest_checkpoint(run.folder)
        until(lambda since=launched: (run.metrics.time > since).any() or not read_state(run.folder).active, 600)
        request_save(run.folder)
        until(lambda old=saved: newest_checkpoint(run.folder) != old)
        until(lambda: len(run.metrics) > newest_checkpoint(run.folder))
        crew = Crew.of(run.folder)
        everyone = list(map(identify, [crew.supervisor, *crew.supervisor.children(recursive=True)]))
        began = time.monotonic()
        cause(crew)

        assert run.wait(seconds).status == "failed"
        print(f"{words}: {time.monotonic() - began:.1f} s")
        assert words in repr(run)
        assert not any(map(living, everyone))
        run.resume()
    assert Record.read(run.folder).predicted_memory == 7

    run.stop()
    (tmp_path / "hurry").touch()
    assert run.resume(devices=1).wait(600).status == "finished", repr(run)
    assert Record.read(run.folder).predicted_memory is None
    unbroken = launch(SPEC.replace(devices=1)).wait(600)
    assert run.metrics.loss.tolist() == pytest.approx(unbroken.metrics.loss.tolist(), abs=2e-3)
