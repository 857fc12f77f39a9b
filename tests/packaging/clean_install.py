"""Install the workbench as a user would, in a new environment without Node, and train a model from a browser.

    python tests/packaging/clean_install.py wheel|git|binder NEW_FOLDER

This takes several minutes and several gigabytes, so `make test` does not run it. `git` and `binder` install the last
commit, and not the working tree.
"""

import argparse
import contextlib
import json
import os
import re
import statistics
import subprocess
import sys
import threading
import time
from pathlib import Path

import psutil
from playwright.sync_api import expect

REPOSITORY = Path(__file__).resolve().parents[2]
sys.path.append(str(REPOSITORY / "tests"))

from support.lab import browsing, in_kernel, jupyter_folders, serving  # noqa: E402

BINDER_BASE = ["jupyterlab==4.4.*", "notebook==7.4.*", "ipywidgets"]
BINDER_MEMORY = 2 * 10**9
TRAINING_TIMEOUT = 1_800_000  # In milliseconds.
TIMED_IMPORT = "import time; began = time.perf_counter(); import workbench; print(time.perf_counter() - began)"
RECORD_PLOT_TIMES = """() => {
  const seen = (window.stepsSeen = {});
  const lastStep = () => document.querySelector("[data-plot=loss]")?.data?.[0]?.x.at(-1) ?? 0;
  setInterval(() => (seen[lastStep()] ??= Date.now() / 1000), 20);
}"""


class Machine:
    """A Python environment and a working folder, both outside the checkout."""

    def __init__(self, folder: Path) -> None:
        self.folder, self.home, self.bin = folder, folder / "home", folder / "env" / "bin"
        inherited = {key: value for key, value in os.environ.items() if not key.startswith(("PYTHON", "JUPYTER"))}
        self.environment = inherited | jupyter_folders(folder) | {"PATH": f"{self.bin}:{folder / 'tools'}"}

    def create(self) -> None:
        (self.folder / "tools").mkdir(parents=True)
        for tool in Path("/usr/bin").iterdir():
            if tool.name not in ("node", "nodejs", "npm", "npx", "yarn", "corepack"):
                (self.folder / "tools" / tool.name).symlink_to(tool)
        self.home.mkdir()
        self.run(sys.executable, "-m", "venv", self.bin.parent)

    def run(self, *command: object) -> str:
        return subprocess.check_output(list(map(str, command)), cwd=self.home, env=self.environment, text=True)


def install(machine: Machine, source: str, torch: str) -> None:
    machine.create()
    if source == "wheel":
        machine.run("pip", "wheel", "--no-deps", "--wheel-dir", machine.folder, REPOSITORY)
        machine.run("pip", "install", *machine.folder.glob("*.whl"), *torch.split())
    elif source == "git":
        machine.run("pip", "install", f"git+{REPOSITORY.as_uri()}", *torch.split())
    else:
        machine.run("pip", "install", *BINDER_BASE, *torch.split())
        machine.run("git", "clone", "--quiet", REPOSITORY, ".")
        machine.run("bash", "binder/postBuild")


class MemoryWatch(threading.Thread):
    """Tracks the peak total memory (PSS) of the environment's processes.

    They are found by their executable, because a run is not a child process of the Jupyter server.
    """

    def __init__(self, machine: Machine) -> None:
        super().__init__(daemon=True)
        self.peak: list[tuple[int, str]] = []
        self._prefix = str(machine.bin)

    @property
    def total(self) -> int:
        return sum(size for size, _ in self.peak)

    def run(self) -> None:
        while True:
            now = []
            for process in psutil.process_iter():
                with contextlib.suppress(psutil.Error):
                    if (command := " ".join(process.cmdline())).startswith(self._prefix):
                        now.append((process.memory_full_info().pss, command.replace(self._prefix, "")[:150]))
            if sum(size for size, _ in now) > self.total:
                self.peak = now
            time.sleep(0.5)


def time_the_form(page) -> float:
    """The seconds from running the cell in a new kernel until the form is visible."""
    in_kernel(page, "await kernel.restart(); await kernel.requestExecute({code: ''}).done;")
    page.evaluate("jupyterapp.commands.execute('notebook:clear-all-cell-outputs')")
    began = time.monotonic()
    page.evaluate("void jupyterapp.commands.execute('notebook:run-all-cells')")
    page.wait_for_function("document.querySelector('.wb-root [data-key=strategy]')?.checkVisibility()")
    return time.monotonic() - began


def plot_delays(steps: list[dict], seen: dict[str, float]) -> list[float]:
    """For each step, the seconds from its event until the plot first showed it."""
    return [min(when for last, when in seen.items() if int(last) >= step["step"]) - step["time"] for step in steps]


def choose_zero3_with_offload(page) -> None:
    for key, label in {"strategy": "ZeRO-3", "offload": "All"}.items():
        page.locator(f"[data-key={key}]").get_by_role("radio", name=label, exact=True).check()
    page.get_by_text("More settings", exact=True).click()
    page.locator("[data-group=Training] summary").click()
    for key, text in {"devices": "2", "batch_size": "4", "max_steps": "20"}.items():
        page.locator(f"[data-key={key}] input").fill(text)
        page.locator(f"[data-key={key}] input").press("Enter")


def train(machine: Machine, source: str) -> None:
    command = ["binder/start", "jupyter", "lab", "--allow-root"] if source == "binder" else ["workbench"]
    watch = MemoryWatch(machine)
    watch.start()
    with serving(command, machine.home, machine.environment) as (url, _), browsing(url) as page:
        expect(page.get_by_text("Ready to launch")).to_be_visible(timeout=TRAINING_TIMEOUT)
        print(f"form on screen: {time_the_form(page):.2f} s, at a load average of {os.getloadavg()[0]:.1f}")
        if source != "binder":
            choose_zero3_with_offload(page)
            page.evaluate("jupyterapp.commands.execute('training-workbench:show-runs')")
        page.evaluate(RECORD_PLOT_TIMES)
        page.get_by_role("button", name="Launch", exact=True).click()
        page.wait_for_function(
            "document.querySelector('[data-plot=loss]')?.data?.[0]?.x.length", timeout=TRAINING_TIMEOUT
        )
        page.screenshot(path=machine.folder / "training.png")
        expect(page.locator(".twb-status")).to_have_text(re.compile("finished|failed"), timeout=TRAINING_TIMEOUT)
        assert page.locator(".twb-status").inner_text() == "finished", page.locator(".twb-run").inner_text()
        page.get_by_role("button", name="Open the monitor of").click()
        expect(page.locator(".twb-monitor .wb-run-heading")).to_be_visible()
        seen = page.evaluate("stepsSeen")

    (run,) = (machine.home / "runs").iterdir()
    events = list(map(json.loads, (run / "events.jsonl").read_text().splitlines()))
    steps = [event for event in events if event["event"] == "step"]
    losses, delays = [step["loss"] for step in steps], plot_delays(steps, seen)
    assert losses[-1] < losses[0] and (run / "model" / "config.json").is_file()
    print(f"trained: loss {losses[0]:.2f} to {losses[-1]:.2f} in {len(losses)} steps")
    print(f"delay until a step is plotted: median {statistics.median(delays):.2f} s, maximum {max(delays):.2f} s")
    print(
        f"peak memory: {watch.total / 1e9:.2f} GB",
        *(f"  {size / 1e6:4.0f} MB {what}" for size, what in watch.peak),
        sep="\n",
    )
    assert source != "binder" or watch.total < BINDER_MEMORY


def check(machine: Machine, source: str) -> None:
    print("JupyterLab", machine.run("jupyter", "lab", "--version").strip())
    train(machine, source)
    assert "finished" in machine.run("workbench", "ls")
    seconds = statistics.median(float(machine.run("python", "-P", "-c", TIMED_IMPORT)) for _ in range(5))
    print(f"import workbench: {seconds:.3f} s")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("source", choices=["wheel", "git", "binder"])
    parser.add_argument("folder", type=Path)
    parser.add_argument("--torch", default="", help="the pip requirement for torch, such as torch==2.13.0")
    arguments = parser.parse_args()
    new = Machine(arguments.folder.resolve())
    install(new, arguments.source, arguments.torch)
    check(new, arguments.source)
