"""DeepSpeed's disk op takes minutes to build. That starts at once, and the tests that need it go last."""

import os
import subprocess
import sys

import psutil
import pytest
from support.launching import environment

NEED_DISK_OP = ("test_nvme.py",)
BUILD = "from workbench.recipe.runtime.strategies.nvme import build_disk_op; build_disk_op()"


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(config, items):
    items.sort(key=lambda item: item.path.name in NEED_DISK_OP)
    builds = os.environ.get("PYTEST_XDIST_WORKER", "gw0") == "gw0" and not config.option.collectonly
    if builds and items and items[-1].path.name in NEED_DISK_OP:
        quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}  # The tests meet any error again.
        build = psutil.Popen([sys.executable, "-c", BUILD], env=environment(MAX_JOBS="1"), **quiet)

        def end_build():
            for process in [*build.children(recursive=True), build] if build.poll() is None else []:
                process.kill()

        config.add_cleanup(end_build)
