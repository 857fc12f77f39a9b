"""The queue's rules on real tickets, and real runs that go through the queue for made-up GPUs."""

import os
from pathlib import Path

import pytest

from workbench import launch
from workbench.errors import UserError
from workbench.runs.launch import gpus
from workbench.runs.launch.processes import RunProcesses
from workbench.runs.launch.queue import Ticket

GPUS = ["a", "b", "c"]


def test_each_device_goes_to_one_ticket_at_a_time_in_queue_order():
    first, large, small = Ticket.take(2, GPUS), Ticket.take(2, GPUS), Ticket.take(1, GPUS)
    elsewhere = Ticket.take(1, ["d"])

    assert [small.admit(), large.admit(), first.admit()] == [[], [], ["a", "b"]]
    assert [large.admit(), small.admit(), elsewhere.admit()] == [[], [], ["d"]]  # The small one may not overtake.
    os.close(first.descriptor)
    assert [large.admit(), small.admit()] == [["a", "b"], ["c"]]


def test_a_damaged_ticket_holds_nothing():
    ticket = Ticket.take(1, GPUS)
    Path(ticket.path).with_name("0.ticket").write_text('{"holds": ["a"], "processes": [7, {"pid": "x"}]}')
    assert ticket.admit() == ["a"]


@pytest.fixture
def on_two_gpus(monkeypatch, toy):
    """Gives the toy script with some value of `devices`."""
    monkeypatch.setattr(
        gpus, "visible", lambda: [gpus.VisibleGpu(f"GPU-{index}", str(index), "model") for index in (0, 1)]
    )

    def script(devices):
        Path("toy.py").write_text(toy().read_text().replace("field(default_factory=lambda: [0, 0])", str(devices)))
        return "toy.py"

    return script


def gpus_seen(run):
    log = (run.folder / "output.log").read_text()
    return log.partition("sees GPUs [")[2].partition("]")[0]


def test_runs_take_free_gpus_and_the_next_waits_even_for_one_that_lost_its_supervisor(on_two_gpus, until):
    first, second = launch(on_two_gpus(1)), launch(on_two_gpus(1), out="elsewhere/second")
    try:
        cancelled, waiting = launch(on_two_gpus([0])), launch(on_two_gpus(1))
        assert [run.status for run in (first, second, cancelled, waiting)] == ["running"] * 2 + ["queued"] * 2
        cancelled.stop()
        assert (cancelled.status, gpus_seen(cancelled)) == ("stopped", "")

        until(lambda: len(first.metrics) and len(second.metrics))
        assert (gpus_seen(first), gpus_seen(second)) == ("0", "1")
        RunProcesses.of(second.folder).supervisor.kill()
        killed_at = len(second.metrics)
        until(lambda: len(second.metrics) > killed_at + 12)
        assert waiting.status == "queued"
    finally:
        second.stop()
    assert until(lambda: gpus_seen(waiting)) == "1"


def test_asking_for_more_gpus_than_the_machine_has_is_refused(on_two_gpus):
    with pytest.raises(UserError, match="this machine has 2"):
        launch(on_two_gpus(3))
