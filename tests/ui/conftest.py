import json
import os
import sys
from pathlib import Path

import pytest
from support.lab import browsing, find_chromium, jupyter_folders, serving


@pytest.fixture
def server(tmp_path):
    """With the extension off, since the widgets must work without it."""
    if not find_chromium():
        (pytest.fail if os.environ.get("CI") else pytest.skip)("There is no chromium on PATH.")
    folders = jupyter_folders(tmp_path)
    settings = Path(folders["JUPYTER_CONFIG_DIR"], "labconfig", "page_config.json")
    settings.parent.mkdir(parents=True)
    settings.write_text(json.dumps({"disabledExtensions": {"training-workbench": True}}))
    with serving([sys.executable, "-m", "workbench"], tmp_path, os.environ | folders) as (url, server):
        server.url = url
        yield server


@pytest.fixture
def lab(server):
    return server.url


@pytest.fixture
def page(lab):
    with browsing(lab) as page:
        yield page
