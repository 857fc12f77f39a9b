import time

import pytest

from workbench import list_runs


@pytest.fixture(autouse=True)
def workplace(tmp_path, monkeypatch):
    """Each test works in its own folder, and leaves no run going."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("WORKBENCH_RUNS", str(tmp_path / "runs"))
    yield
    for run in list_runs():
        if (run.folder / "processes.json").exists():
            run.stop(force=True)


@pytest.fixture
def until():
    def wait(condition, timeout=300):
        deadline = time.monotonic() + timeout
        while not (result := condition()):
            assert time.monotonic() < deadline, "The condition never came true."
            time.sleep(0.1)
        return result

    return wait
