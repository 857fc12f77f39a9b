import json
import threading
from pathlib import Path

from workbench.extension import monitors
from workbench.extension.monitors import MONITORS_KEPT, monitor_of


def write_run(name):
    Path(name).mkdir()
    Path(name, "events.jsonl").write_text(json.dumps({"event": "end", "time": 1, "status": "finished"}) + "\n")
    return Path(name).resolve()


def test_a_run_that_a_fix_launches_is_announced_once_and_the_monitor_stays_on_its_own_run():
    monitor, second = monitor_of(str(write_run("first"))), write_run("second")
    monitor._watch(second)
    assert monitor.exchange(None)["successor"] == str(second)
    again = monitor.exchange(None)
    assert (again["successor"], again["traits"]["_monitor"]["name"]) == (None, "first")


def test_the_server_keeps_few_monitors_and_no_thread():
    threads, folders = set(threading.enumerate()), [write_run(f"run-{n}") for n in range(MONITORS_KEPT + 1)]
    for folder in folders:
        monitor_of(str(folder)).exchange({"action": "view", "opened": True})
    assert list(monitors._monitors) == folders[1:]
    assert set(threading.enumerate()) <= threads
