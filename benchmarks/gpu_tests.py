"""Tests as cases, so that together.py can run them beside benchmarks. Nothing is timed until they end.

    python benchmarks/gpu_tests.py TESTS ...

Each of TESTS is a file of tests/training, without test_ and .py. A colon and an expression for pytest's -k may follow.
TESTS_PYTHON may name the Python in which the tests' own packages are installed.
"""

import argparse
import os
import subprocess
import sys
from functools import partial
from pathlib import Path

from harness import Case, Cases, new_parser, run_cases

from workbench.hardware import GIB

ROOT = Path(__file__).resolve().parents[1]


def run_pytest(selection: str, folder: Path) -> tuple[int, str]:
    file, _, expression = selection.partition(":")
    arguments = [f"tests/training/test_{file}.py", "-k", expression, "-q", "--tb=short", f"--basetemp={folder}"]
    command = [sys.executable, "-m", "pytest", *arguments]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, check=False)
    return done.returncode, done.stderr + done.stdout


def run_tests(selection: str, case: Case) -> None:
    python = os.environ.get("TESTS_PYTHON", sys.executable)
    worker = case.worker(python=python, OMP_NUM_THREADS="1", TORCHINDUCTOR_COMPILE_THREADS="2")
    with case.room(4 * GIB, 8 * GIB, pausable=False):
        status, output = worker.call("gpu_tests:run_pytest", selection, case.folder / "tests", seconds=case.timeout)
    if status:
        case.harness.fail(case.name, f"pytest ended with status {status}.\n{output}")
    else:
        case.report(output.strip().splitlines()[-1])


def parse(arguments: list[str] | None = None) -> tuple[argparse.Namespace, Cases]:
    parser = new_parser(__doc__)
    parser.add_argument("tests", nargs="+")
    options = parser.parse_args(arguments)
    return options, {f"tests of {selection}": partial(run_tests, selection) for selection in options.tests}


if __name__ == "__main__":
    run_cases(*parse())
