import os
import sys
from pathlib import Path

import pytest
from support.lab import browsing, find_chromium, jupyter_folders, serving

from workbench import Run, launch

REPOSITORY = Path(__file__).parents[2]


@pytest.fixture
def lab(tmp_path, monkeypatch):
    """Serves this checkout's extension, since an editable install has a copy. Runs go beside their notebooks."""
    monkeypatch.delenv("WORKBENCH_RUNS")
    folders = jupyter_folders(tmp_path)
    for link, target in {
        Path(folders["JUPYTER_DATA_DIR"], "labextensions", "training-workbench"): "built",
        Path(folders["JUPYTER_CONFIG_DIR"], "jupyter_server_config.d"): "jupyter_server_config.d",
    }.items():
        link.parent.mkdir(parents=True)
        link.symlink_to(REPOSITORY / "extensions" / target)
    environment = os.environ | folders | {"JUPYTER_PREFER_ENV_PATH": "0"}
    with serving([sys.executable, "-m", "workbench"], tmp_path, environment) as (url, _):
        yield url


@pytest.fixture
def page(lab):
    if not find_chromium():
        (pytest.fail if os.environ.get("CI") else pytest.skip)("There is no chromium on PATH.")
    with browsing(lab) as page:
        yield page


@pytest.fixture
def toy(tmp_path, monkeypatch):
    """Launches the toy script as a kernel in `folder` would."""
    runs = []

    def start(folder, fault="", out=None) -> Run:
        (tmp_path / folder).mkdir(exist_ok=True)
        with monkeypatch.context() as patch:
            patch.chdir(tmp_path / folder)
            patch.setenv("TOY", fault)
            runs.append(launch(REPOSITORY / "tests" / "runs" / "toy_train.py", out))
        return runs[-1]

    yield start
    for run in runs:
        run.stop(force=True)
