"""DeepSpeed's disk op takes minutes to build. That starts at once, and the tests that need it go late."""

import os
import subprocess
import sys

import psutil
import pytest
from support.launching import environment

NEED_DISK_OP = ("test_nvme.py",)
SHORT_TESTS = ("planning", "data")  # These folders go last, so that both workers end together.
BUILD = "from workbench.recipe.runtime.strategies.nvme import build_disk_op; build_disk_op()"


def lateness(item):
    folder = item.path.parent.name
    return 2 + SHORT_TESTS.index(folder) if folder in SHORT_TESTS else int(item.path.name in NEED_DISK_OP)


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(config, items):
    items.sort(key=lateness)
    builds = os.environ.get("PYTEST_XDIST_WORKER", "gw0") == "gw0" and not config.option.collectonly
    if builds and any(item.path.name in NEED_DISK_OP for item in items):
        variables = environment(MAX_JOBS="1")
        variables["PATH"] = os.pathsep.join([str(config.rootpath / "tests" / "support" / "unity"), variables["PATH"]])
        quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}  # The tests meet any error again.
        build = psutil.Popen([sys.executable, "-c", BUILD], env=variables, **quiet)

        def end_build():
            for process in [*build.children(recursive=True), build] if build.poll() is None else []:
                process.kill()

        config.add_cleanup(end_build)
